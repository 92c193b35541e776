"""OpenAI's Responses API for embedded workers: a chat of plain text, which is never stored."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Annotated, Any, ClassVar, Literal

from fastapi.responses import JSONResponse, Response
from pydantic import BeforeValidator, Field

from kvtransfer_services.router.http.limits import MAX_SETTING_ITEMS
from kvtransfer_services.router.http.responses import Json, event
from kvtransfer_services.router.openai.replies import Delta, ReplyBuilder
from kvtransfer_services.router.openai.schema import (
    ChatRequest,
    Count,
    Many,
    StrictModel,
    Text,
    only_text,
)

_ECHOED = ("instructions", "max_output_tokens", "metadata", "temperature", "top_p")


class TextContent(StrictModel):
    NEUTRAL: ClassVar[Mapping[str, Sequence[object]]] = {"annotations": [[]], "logprobs": [[]]}

    type: Literal["input_text", "output_text"]
    text: Text


_content = BeforeValidator(only_text("input_text", "output_text"), str | list[TextContent])


class InputMessage(StrictModel):
    """One turn. It may be an item of an earlier response's `output`."""

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Many[TextContent], _content]
    id: Text | None = None
    status: Text | None = None


def _as_messages(given: object) -> object:
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    return only_text("message")(given)


class ResponsesRequest(StrictModel):
    """The body of /v1/responses."""

    NEUTRAL: ClassVar[Mapping[str, Sequence[object]]] = {
        "background": [False],
        "include": [[]],
        "parallel_tool_calls": [False, True],
        "reasoning": [{}],
        "service_tier": ["auto", "default"],
        "store": [False],
        "text": [{}, {"format": {"type": "text"}}],
        "tool_choice": ["auto", "none"],
        "tools": [[]],
        "top_logprobs": [0],
        "truncation": ["disabled"],
    }

    model: Text | None = None
    instructions: Text | None = None
    input: Annotated[
        Annotated[Many[InputMessage], Field(min_length=1)],
        BeforeValidator(_as_messages, str | list[InputMessage]),
    ]
    max_output_tokens: Annotated[Count, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)] | None = None
    stream: bool = False
    cache_salt: Annotated[str, Field(max_length=MAX_SETTING_ITEMS)] = ""
    metadata: Annotated[dict[Text, Text], Field(max_length=16)] | None = None
    user: Text | None = None
    prompt_cache_key: Text | None = None
    safety_identifier: Text | None = None

    def as_chat(self) -> ChatRequest:
        system = self.instructions
        turns: list[Json] = [{"role": "system", "content": system}] if system else []
        for message in self.input:
            parts = [{"type": "text", "text": part.text} for part in message.content]
            turns.append({"role": message.role, "content": parts})
        shared = {name: value for name, value in self if name in ChatRequest.model_fields}
        own = {"messages": turns, "max_tokens": self.max_output_tokens}
        return ChatRequest.model_validate(shared | own)


class ResponseBuilder(ReplyBuilder):
    """Writes a response whose output is one message, with one part of text."""

    def __init__(self, model: str, asked: ResponsesRequest, *rest: Any) -> None:
        super().__init__(model, *rest)
        self._echo = {name: getattr(asked, name) for name in _ECHOED}
        self._item_id = str(self._head["id"]).replace("resp", "msg", 1)
        self._numbers, self._texts = count(), list[str]()

    def _whole(self, deltas: Sequence[Sequence[Delta]]) -> Response:
        self._texts = [delta.text for delta in deltas[0]]
        return JSONResponse(self._response(deltas[0][-1].finish_reason))

    def _events(self, delta: Delta) -> bytes:
        place = {"item_id": self._item_id, "output_index": 0, "content_index": 0}
        events: list[tuple[str, Json]] = []
        if not self._texts:
            events += (
                (name, {"response": self._response(None)}) for name in ("created", "in_progress")
            )
            item: Json = self._item("in_progress") | {"content": []}
            events.append(("output_item.added", {"output_index": 0, "item": item}))
            events.append(("content_part.added", place | {"part": self._part()}))
        self._texts.append(delta.text)
        if delta.text:
            events.append(("output_text.delta", place | {"delta": delta.text, "logprobs": []}))
        if delta.finish_reason:
            response, part = self._response(delta.finish_reason), self._part()
            events.append(("output_text.done", place | {"text": part["text"], "logprobs": []}))
            events.append(("content_part.done", place | {"part": part}))
            events.append(("output_item.done", {"output_index": 0, "item": response["output"][0]}))
            events.append((response["status"], {"response": response}))
        named = ((f"response.{name}", body) for name, body in events)
        return b"".join(
            event({"type": name, "sequence_number": next(self._numbers)} | body, name)
            for name, body in named
        )

    def _part(self) -> Json:
        return {"type": "output_text", "text": "".join(self._texts), "annotations": []}

    def _item(self, status: str) -> Json:
        about = {"id": self._item_id, "type": "message", "role": "assistant", "status": status}
        return about | {"content": [self._part()]}

    def _response(self, finish_reason: str | None) -> Json:
        response = self._echo | {
            "id": self._head["id"],
            "object": "response",
            "created_at": self._head["created"],
            "model": self._head["model"],
            "status": "in_progress",
            "output": [],
            "store": False,
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
        }
        if not finish_reason:
            return response
        is_cut = finish_reason == "length"
        return response | {
            "status": (status := "incomplete" if is_cut else "completed"),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(status)],
            "usage": {
                "input_tokens": self._prompt_tokens,
                "input_tokens_details": {"cached_tokens": sum(self._cached.values())},
                "output_tokens": self._generated,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": self._prompt_tokens + self._generated,
            },
            "kv_transfer": self._kv_transfer(),
        }
