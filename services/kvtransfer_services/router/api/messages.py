"""Anthropic's Messages API for embedded workers: a chat of plain text, in that API's words."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from fastapi.responses import JSONResponse, Response
from pydantic import BeforeValidator, Field

from kvtransfer_services.router.http.limits import MAX_SETTING_ITEMS
from kvtransfer_services.router.http.responses import FieldError, Json, event
from kvtransfer_services.router.openai.replies import Delta, ReplyBuilder
from kvtransfer_services.router.openai.schema import (
    ChatRequest,
    Count,
    Many,
    Stops,
    StrictModel,
    Text,
    only_text,
)


class TextBlock(StrictModel):
    type: Literal["text"]
    text: Text
    citations: None = None
    cache_control: dict[str, Any] | None = None
    """A hint for the cache, which keeps every prefix anyway."""


Content = Annotated[Many[TextBlock], BeforeValidator(only_text("text"), str | list[TextBlock])]


class Message(StrictModel):
    role: Literal["user", "assistant", "system"]
    content: Content


class CountRequest(StrictModel):
    """The body of /v1/messages/count_tokens."""

    NEUTRAL: ClassVar[Mapping[str, Sequence[object]]] = {
        "service_tier": ["auto", "standard_only"],
        "thinking": [{"type": "disabled"}],
        "tool_choice": [{"type": "auto"}, {"type": "none"}],
        "tools": [[]],
    }

    model: Text | None = None
    system: Content = Field(default=[])
    messages: Annotated[Many[Message], Field(min_length=1)]
    cache_control: dict[str, Any] | None = None

    def as_chat(self) -> ChatRequest:
        if self.messages[-1].role == "assistant":
            raise FieldError("messages", "embedded workers cannot continue an assistant's message")
        system = "".join(block.text for block in self.system)
        turns: list[Json] = [{"role": "system", "content": system}] if system else []
        for message in self.messages:
            parts = [{"type": "text", "text": block.text} for block in message.content]
            turns.append({"role": message.role, "content": parts})
        shared = {name: value for name, value in self if name in ChatRequest.model_fields}
        return ChatRequest.model_validate(shared | {"messages": turns})


class MessagesRequest(CountRequest):
    """The body of /v1/messages."""

    max_tokens: Annotated[Count, Field(ge=1)]
    stop: Stops = Field(default=[], alias="stop_sequences")
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Count = 0
    stream: bool = False
    cache_salt: Annotated[str, Field(max_length=MAX_SETTING_ITEMS)] = ""
    metadata: dict[str, Any] | None = None
    """The client's own label. It asks nothing of the answer."""


class MessageBuilder(ReplyBuilder):
    """Writes a message with one block of text."""

    def _whole(self, deltas: Sequence[Sequence[Delta]]) -> Response:
        content = [{"type": "text", "text": "".join(delta.text for delta in deltas[0])}]
        message = self._message() | {"content": content} | _ending(deltas[0][-1])
        return JSONResponse(message | {"kv_transfer": self._kv_transfer()})

    def _events(self, delta: Delta) -> bytes:
        events: list[tuple[str, Json]] = []
        if not self._begun:
            self._begun.add(0)
            block = {"index": 0, "content_block": {"type": "text", "text": ""}}
            events += (
                ("message_start", {"message": self._message()}),
                ("content_block_start", block),
            )
        if delta.text:
            text = {"type": "text_delta", "text": delta.text}
            events.append(("content_block_delta", {"index": 0, "delta": text}))
        if delta.finish_reason:
            events.append(("content_block_stop", {"index": 0}))
            usage = self._message()["usage"]
            events.append(("message_delta", {"delta": _ending(delta), "usage": usage}))
            events.append(("message_stop", {"kv_transfer": self._kv_transfer()}))
        return b"".join(event({"type": name} | body, name) for name, body in events)

    def _message(self) -> Json:
        cached = sum(self._cached.values())
        usage = {"input_tokens": self._prompt_tokens - cached, "cache_read_input_tokens": cached}
        return {
            "id": self._head["id"],
            "type": "message",
            "role": "assistant",
            "model": self._head["model"],
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage | {"output_tokens": self._generated},
        }


def _ending(last: Delta) -> Json:
    reason = "max_tokens" if last.finish_reason == "length" else "end_turn"
    return {"stop_reason": "stop_sequence" if last.stop else reason, "stop_sequence": last.stop}
