"""Deltas to OpenAI's response objects, whole or in chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any, ClassVar

from kvtransfer.client import Handoff
from kvtransfer_services.router.generation import Choice, Delta
from kvtransfer_services.router.schema import GenerationRequest

Json = dict[str, Any]


class Reply(ABC):
    """Give it every delta, through either `add` or `chunks`."""

    ID_PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(self, model: str, request: GenerationRequest, choices: Sequence[Choice]) -> None:
        self.id = f"{self.ID_PREFIX}-{uuid.uuid4().hex}"
        self._head = {"id": self.id, "created": int(time.time()), "model": model}
        self._request = request
        self._prompt_tokens = sum(len(choice.prompt) for choice in choices[:: request.n])
        self._deltas: list[list[Delta]] = [[] for _ in choices]
        self._unfinished = len(choices)

    @abstractmethod
    def _whole_text(self, text: str) -> Json: ...

    @abstractmethod
    def _chunk_text(self, text: str, is_first: bool) -> Json: ...

    def add(self, delta: Delta) -> None:
        self._deltas[delta.index].append(delta)
        self._unfinished -= delta.finish_reason is not None

    def whole(self) -> Json:
        choices = [
            self._choice(deltas) | self._whole_text("".join(delta.text for delta in deltas))
            for deltas in self._deltas
        ]
        body = {**self._head, "object": self.WHOLE, "choices": choices}
        return body | {"usage": self._usage(), "kv_transfer": self._kv_transfer()}

    def chunks(self, delta: Delta) -> Iterator[Json]:
        text = self._chunk_text(delta.text, is_first=not self._deltas[delta.index])
        self.add(delta)
        chunk = {**self._head, "object": self.CHUNK, "choices": [self._choice([delta]) | text]}
        if self._request.stream_options.include_usage:
            chunk["usage"] = None
            if not self._unfinished:
                yield chunk
                chunk = chunk | {"choices": [], "usage": self._usage()}
        yield chunk if self._unfinished else chunk | {"kv_transfer": self._kv_transfer()}

    def _choice(self, deltas: Sequence[Delta]) -> Json:
        last = deltas[-1]
        choice: Json = {"index": last.index, "logprobs": None, "finish_reason": last.finish_reason}
        if self._request.return_token_ids:
            choice["token_ids"] = [token for delta in deltas for token in delta.tokens]
        return choice

    def _usage(self) -> Json:
        generated = sum(len(delta.tokens) for deltas in self._deltas for delta in deltas)
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": self._prompt_tokens + generated,
            # Workers keep no prefix cache, and KV that was computed and then moved is no hit.
            "prompt_tokens_details": {"cached_tokens": 0},
        }

    def _kv_transfer(self) -> Json:
        """Sums over the choices. Where their routes differ, a recompute is never hidden."""
        handoffs = [d.handoff for deltas in self._deltas for d in deltas if d.handoff]
        routes = {handoff.route for handoff in handoffs}
        total = Handoff(
            route=next((r for r in ("recomputed", "disaggregated") if r in routes), "local"),
            transport=",".join(sorted({h.transport for h in handoffs if h.transport})) or None,
            tokens=sum(handoff.tokens for handoff in handoffs),
            bytes=sum(handoff.bytes for handoff in handoffs),
            seconds=sum(handoff.seconds for handoff in handoffs),
        )
        return asdict(total)


class CompletionReply(Reply):
    ID_PREFIX = "cmpl"
    WHOLE = CHUNK = "text_completion"

    def _whole_text(self, text: str) -> Json:
        return {"text": text}

    def _chunk_text(self, text: str, is_first: bool) -> Json:
        return {"text": text}


class ChatReply(Reply):
    ID_PREFIX = "chatcmpl"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def _whole_text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def _chunk_text(self, text: str, is_first: bool) -> Json:
        return {"delta": ({"role": "assistant"} if is_first else {}) | {"content": text}}
