"""Deltas to OpenAI's response objects, whole or in chunks."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

from kvtransfer.client import Handoff
from kvtransfer_services.router.http.responses import Json, total
from kvtransfer_services.router.openai.logprobs import Shapes
from kvtransfer_services.router.openai.schema import GenerationRequest
from kvtransfer_services.router.openai.tokenizer import Tokenizer
from kvtransfer_services.router.openai.writer import Delta, Scored
from kvtransfer_services.router.scheduling.request import Order


class Reply(ABC):
    """Give it every delta, through either `whole` or `chunks`."""

    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(
        self,
        request_id: str,
        model: str,
        tokenizer: Tokenizer,
        request: GenerationRequest,
        orders: Sequence[Order],
    ) -> None:
        self._head = {"id": request_id, "created": int(time.time()), "model": model}
        self._tokenizer, self._request, self._orders = tokenizer, request, orders
        self._shapes = Shapes(tokenizer, request.scores or 0)
        self._prompt_tokens = sum(len(order.prompt) for order in orders)
        self._choices = self._unfinished = len(orders) * request.n
        self._begun: set[int] = set()
        self._handoffs: list[Handoff] = []
        self._cached: dict[int, int] = {}
        self._generated = 0

    @abstractmethod
    def _text(self, text: str, is_first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, scored: Sequence[Scored]) -> Json: ...

    @abstractmethod
    def _place(self, prompt_logprobs: object, body: Json, choice: Json) -> None:
        """Where vLLM has them."""

    def whole(self, deltas: Sequence[Delta]) -> Json:
        by_choice: list[list[Delta]] = [[] for _ in range(self._choices)]
        for delta in deltas:
            self._count(delta)
            by_choice[delta.index].append(delta)
        body = self._body(self.WHOLE, by_choice)
        return body | {"usage": self._usage(), "kv_transfer": self._kv_transfer()}

    def chunks(self, delta: Delta) -> Iterator[Json]:
        self._count(delta)
        chunk, options = self._body(self.CHUNK, [[delta]]), self._request.stream_options
        if options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
            if not self._unfinished:
                yield chunk
                chunk = {**self._head, "object": self.CHUNK, "choices": [], "usage": self._usage()}
        yield chunk if self._unfinished else chunk | {"kv_transfer": self._kv_transfer()}

    def _count(self, delta: Delta) -> None:
        self._generated += len(delta.tokens)
        self._unfinished -= delta.finish_reason is not None
        if delta.step.handoff:
            self._handoffs.append(delta.step.handoff)
            self._cached.setdefault(delta.index // self._request.n, delta.step.cached_tokens)

    def _body(self, kind: str, by_choice: Sequence[Sequence[Delta]]) -> Json:
        request = self._request
        body: Json = {**self._head, "object": kind, "choices": []}
        for deltas in by_choice:
            index, reason = deltas[0].index, deltas[-1].finish_reason
            is_first = index not in self._begun
            self._begun.add(index)
            choice = {"index": index, **self._text("".join(d.text for d in deltas), is_first)}
            choice |= {"logprobs": None, "finish_reason": reason}
            if request.scores is not None:
                choice["logprobs"] = self._logprobs([each for d in deltas for each in d.scored])
            if request.return_token_ids:
                choice["token_ids"] = [token for delta in deltas for token in delta.tokens]
            if request.prompt_logprobs is not None and is_first:
                tokens = self._orders[index // request.n].prompt.tokens
                shapes = Shapes(self._tokenizer, request.prompt_logprobs)
                self._place(shapes.prompt(tokens, deltas[0].step.prompt_logprobs), body, choice)
            body["choices"].append(choice)
        return body

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": self._prompt_tokens + self._generated,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached.values())},
        }

    def _kv_transfer(self) -> Json:
        moved = len(self._handoffs) > len(self._orders)  # One carried on at another worker.
        return vars(total([*self._handoffs, *[Handoff("recomputed")] * moved]))


class CompletionReply(Reply):
    WHOLE = CHUNK = "text_completion"

    def _text(self, text: str, is_first: bool) -> Json:
        return {"text": text}

    def _logprobs(self, scored: Sequence[Scored]) -> Json:
        return self._shapes.completion(scored)

    def _place(self, prompt_logprobs: object, body: Json, choice: Json) -> None:
        choice["prompt_logprobs"] = prompt_logprobs


class ChatReply(Reply):
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def _text(self, text: str, is_first: bool) -> Json:
        message = {"role": "assistant", "content": text} if is_first else {"content": text}
        return {"delta" if self._request.stream else "message": message}

    def _logprobs(self, scored: Sequence[Scored]) -> Json:
        return self._shapes.chat(scored)

    def _place(self, prompt_logprobs: object, body: Json, choice: Json) -> None:
        body["prompt_logprobs"] = prompt_logprobs
