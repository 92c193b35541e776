"""Builds OpenAI's response objects from deltas, whole or in chunks."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from kvtransfer.client import Handoff, Logprobs
from kvtransfer_services.router.http.responses import Json
from kvtransfer_services.router.openai.detokenizer import Delta, ScoredToken
from kvtransfer_services.router.openai.schema import ChatRequest, GenerationRequest
from kvtransfer_services.router.openai.tokenizer import Tokenizer
from kvtransfer_services.router.scheduling.request import WorkerRequest
from kvtransfer_services.router.status.record import total_handoff

_IMPOSSIBLE = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON cannot spell."""


class ReplyBuilder:
    """Builds the reply to one request. Give it every delta, through either `whole` or `chunks`."""

    def __init__(
        self,
        request_id: str,
        model: str,
        tokenizer: Tokenizer,
        body: GenerationRequest,
        requests: Sequence[WorkerRequest],
    ) -> None:
        self._body, self._requests, self._is_chat = body, requests, isinstance(body, ChatRequest)
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {"id": request_id, "created": int(time.time()), "model": model}
        self._head["object"] = chat_kind if self._is_chat else "text_completion"
        self._logprobs = LogprobsFormat(tokenizer, body.num_logprobs or 0)
        self._prompt_logprobs = LogprobsFormat(tokenizer, body.prompt_logprobs or 0)
        self._prompt_tokens = sum(len(request.prompt) for request in requests)
        self._choices = self._unfinished = len(requests) * body.n
        self._begun: set[int] = set()
        self._handoffs: list[Handoff] = []
        self._cached: dict[int, int] = {}
        self._generated = 0

    def whole(self, deltas: Sequence[Delta]) -> Json:
        by_choice: list[list[Delta]] = [[] for _ in range(self._choices)]
        for delta in deltas:
            self._count(delta)
            by_choice[delta.choice].append(delta)
        return self._reply(by_choice) | {"usage": self._usage(), "kv_transfer": self._kv_transfer()}

    def chunks(self, delta: Delta) -> Iterator[Json]:
        self._count(delta)
        chunk, options = self._reply([[delta]]), self._body.stream_options
        if options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
            if not self._unfinished:
                yield chunk
                chunk = {**self._head, "choices": [], "usage": self._usage()}
        yield chunk if self._unfinished else chunk | {"kv_transfer": self._kv_transfer()}

    def _count(self, delta: Delta) -> None:
        self._generated += len(delta.tokens)
        self._unfinished -= delta.finish_reason is not None
        if delta.step.handoff:
            self._handoffs.append(delta.step.handoff)
            self._cached.setdefault(delta.choice // self._body.n, delta.step.cached_tokens)

    def _reply(self, by_choice: Sequence[Sequence[Delta]]) -> Json:
        body = self._body
        reply: Json = {**self._head, "choices": []}
        for deltas in by_choice:
            index, text = deltas[0].choice, "".join(delta.text for delta in deltas)
            is_first = index not in self._begun
            self._begun.add(index)
            choice: Json = {"index": index}
            if self._is_chat:
                role = {"role": "assistant"} if is_first else {}
                choice["delta" if body.stream else "message"] = role | {"content": text}
            else:
                choice["text"] = text
            choice |= {"logprobs": None, "finish_reason": deltas[-1].finish_reason}
            if body.num_logprobs is not None:
                shape = self._logprobs.chat if self._is_chat else self._logprobs.completion
                choice["logprobs"] = shape([each for delta in deltas for each in delta.scored])
            if body.return_token_ids:
                choice["token_ids"] = [token for delta in deltas for token in delta.tokens]
            if body.prompt_logprobs is not None and is_first:
                tokens = self._requests[index // body.n].prompt.tokens
                scores = self._prompt_logprobs.prompt(tokens, deltas[0].step.prompt_logprobs)
                (reply if self._is_chat else choice)["prompt_logprobs"] = scores  # As in vLLM.
            reply["choices"].append(choice)
        return reply

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": self._prompt_tokens + self._generated,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached.values())},
        }

    def _kv_transfer(self) -> Json:
        moved = len(self._handoffs) > len(self._requests)  # One carried on at another worker.
        return vars(total_handoff([*self._handoffs, *[Handoff("recomputed")] * moved]))


@dataclass(frozen=True)
class LogprobsFormat:
    """Writes logprobs in the three shapes of the API."""

    tokenizer: Tokenizer
    count: int
    """How many alternatives each token lists."""

    def completion(self, scored: Sequence[ScoredToken]) -> Json:
        def top(token: int, logprobs: Logprobs) -> dict[str, float]:
            listed = dict(self._top(logprobs)) | {token: _finite(logprobs.logprob)}
            return {self._name(each): logprob for each, logprob in listed.items()}

        return {
            "tokens": [self._name(token) for token, _, _ in scored],
            "token_logprobs": [found and _finite(found.logprob) for _, _, found in scored],
            "top_logprobs": [found and top(token, found) for token, _, found in scored],
            "text_offset": [offset for _, offset, _ in scored],
        }

    def chat(self, scored: Sequence[ScoredToken]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            spelling = list(self.tokenizer.spell(token))
            return {"token": self._name(token), "logprob": logprob, "bytes": spelling}

        content = [
            entry(token, _finite(found.logprob))
            | {"top_logprobs": [entry(*each) for each in self._top(found)]}
            for token, _, found in scored
            if found
        ]
        return {"content": content, "refusal": None}

    def prompt(self, tokens: Sequence[int], scores: Sequence[Logprobs]) -> list[Json | None]:
        """Write vLLM's `prompt_logprobs`: by token id, the prompt's own token first."""

        def entries(token: int, found: Logprobs) -> Json:
            ranked = {token: (_finite(found.logprob), found.rank)}
            for rank, (each, logprob) in enumerate(self._top(found), 1):
                ranked.setdefault(each, (logprob, rank))
            return {
                str(each): {"logprob": logprob, "rank": rank, "decoded_token": self._name(each)}
                for each, (logprob, rank) in ranked.items()
            }

        return [None, *map(entries, tokens[1:], scores)]

    def _top(self, logprobs: Logprobs) -> Iterator[tuple[int, float]]:
        return ((token, _finite(each)) for token, each in islice(logprobs.top.items(), self.count))

    def _name(self, token: int) -> str:
        """Name a token. Parts of characters are escaped as by OpenAI, or all would be one key."""
        spelling = self.tokenizer.spell(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def _finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE
