"""Turns the workers' steps into OpenAI's response objects, whole or in chunks."""

import time
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from typing import NamedTuple

from fastapi.responses import JSONResponse, Response

from kvtransfer import Handoff, Logprobs, Step
from kvtransfer.rpc.tracing import REQUEST_ID
from kvtransfer_services.router.backends.base import WorkerRequest
from kvtransfer_services.router.http.responses import Json, event
from kvtransfer_services.router.openai.schema import ChatRequest, GenerationRequest
from kvtransfer_services.router.openai.tokenizer import Detokenizer, StopScanner, Tokenizer
from kvtransfer_services.router.status.record import total_handoff

_IMPOSSIBLE = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON cannot spell."""


class ScoredToken(NamedTuple):
    token: int
    offset: int
    """Where it begins in the choice's text, in characters."""
    logprobs: Logprobs | None
    """None for a prompt's first token, which follows from nothing."""


class Delta(NamedTuple):
    """What a choice gained in one step. Its last delta has a finish reason."""

    choice: int
    text: str
    tokens: Sequence[int]
    finish_reason: str | None
    scored: Sequence[ScoredToken]
    step: Step
    stop: str | None
    """The stop string that ended it."""


class ChoiceWriter:
    """Turns the steps of one choice into what the client is shown of them."""

    def __init__(
        self, tokenizer: Tokenizer, body: GenerationRequest, index: int, prompt: Sequence[int]
    ) -> None:
        self._tokenizer, self._body = tokenizer, body
        self._index, self._prompt = index, prompt
        self._detokenizer = Detokenizer(tokenizer, prompt)
        self._scanner = StopScanner(body.stop)
        self._count = self._offset = 0

    def write(self, step: Step) -> Delta:
        scanner, taken = self._scanner, 0
        text, scored = self._echo(step) if self._body.echo and not self._count else ("", [])
        for token in step.tokens:
            if step.logprobs:
                scored.append(ScoredToken(token, self._offset, step.logprobs[taken]))
            taken += 1
            self._count += 1
            # The token that stopped the worker is counted, but like a stop string it is not shown.
            if step.finish_reason == "stop" and taken == len(step.tokens):
                break
            self._offset += len(piece := self._detokenizer.add(token))
            text += scanner.add(piece, may_stop=self._count > self._body.min_tokens)
            if scanner.stopped:
                break
        if step.finish_reason and not scanner.stopped:
            text += scanner.add(self._detokenizer.rest()) + scanner.held
        reason = "stop" if scanner.stopped else step.finish_reason
        return Delta(self._index, text, step.tokens[:taken], reason, scored, step, scanner.stopped)

    def _echo(self, step: Step) -> tuple[str, list[ScoredToken]]:
        """Return the prompt as it was given, and its tokens if logprobs were asked for."""
        given, tokenizer = self._body.prompts[self._index // self._body.n], self._tokenizer
        text = given if isinstance(given, str) else tokenizer.decode(self._prompt, special=True)
        self._offset = len(text)
        if self._body.num_logprobs is None:
            return text, []
        if isinstance(given, str):
            offsets = tokenizer.offsets(given)
        else:
            spelled = map(Detokenizer(tokenizer, (), special=True).add, self._prompt[:-1])
            offsets = list(accumulate(map(len, spelled), initial=0))
        return text, list(map(ScoredToken, self._prompt, offsets, [None, *step.prompt_logprobs]))


class ReplyBuilder:
    """Writes a completion or a chat. For another API, override `_whole` and `_events`."""

    def __init__(
        self, model: str, tokenizer: Tokenizer, body: GenerationRequest, asked: list[WorkerRequest]
    ) -> None:
        self._body, self._requests, self._is_chat = body, asked, isinstance(body, ChatRequest)
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {"id": REQUEST_ID.get(), "created": int(time.time()), "model": model}
        self._head["object"] = chat_kind if self._is_chat else "text_completion"
        self._tokenizer = tokenizer
        self._prompt_tokens = sum(len(request.prompt) for request in asked)
        self.unfinished = len(asked) * body.n
        self._deltas: list[list[Delta]] = [[] for _ in range(self.unfinished)]
        self._begun: set[int] = set()
        self._handoffs: list[Handoff] = []
        self._cached: dict[int, int] = {}
        self._generated = 0

    def add(self, delta: Delta) -> Response | bytes | None:
        """Return what to send now: a stream's next events, or the whole reply once it is done."""
        self._generated += len(delta.tokens)
        self.unfinished -= delta.finish_reason is not None
        if delta.step.handoff:
            self._handoffs.append(delta.step.handoff)
            self._cached.setdefault(delta.choice // self._body.n, delta.step.cached_tokens)
        if self._body.stream:
            return self._events(delta)
        self._deltas[delta.choice].append(delta)
        return None if self.unfinished else self._whole(self._deltas)

    def _whole(self, deltas: Sequence[Sequence[Delta]]) -> Response:
        totals = {"usage": self._usage(), "kv_transfer": self._kv_transfer()}
        return JSONResponse(self._reply(deltas) | totals)

    def _events(self, delta: Delta) -> bytes:
        return b"".join(map(event, self._chunks(delta)))

    def _chunks(self, delta: Delta) -> Iterator[Json]:
        chunk, options = self._reply([[delta]]), self._body.stream_options
        if options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
            if not self.unfinished:
                yield chunk
                chunk = {**self._head, "choices": [], "usage": self._usage()}
        yield chunk if self.unfinished else chunk | {"kv_transfer": self._kv_transfer()}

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
                shape = self._chat_logprobs if self._is_chat else self._completion_logprobs
                choice["logprobs"] = shape([each for delta in deltas for each in delta.scored])
            if body.return_token_ids:
                choice["token_ids"] = [token for delta in deltas for token in delta.tokens]
            if body.prompt_logprobs is not None and is_first:
                tokens = self._requests[index // body.n].prompt.tokens
                scores = self._score_prompt(tokens, deltas[0].step.prompt_logprobs)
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

    def _completion_logprobs(self, scored: Sequence[ScoredToken]) -> Json:
        def top(token: int, found: Logprobs) -> dict[str, float]:
            listed = dict(_top(found, self._body.num_logprobs)) | {token: _finite(found.logprob)}
            return {self._name(each): logprob for each, logprob in listed.items()}

        return {
            "tokens": [self._name(token) for token, _, _ in scored],
            "token_logprobs": [found and _finite(found.logprob) for _, _, found in scored],
            "top_logprobs": [found and top(token, found) for token, _, found in scored],
            "text_offset": [offset for _, offset, _ in scored],
        }

    def _chat_logprobs(self, scored: Sequence[ScoredToken]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            spelling = list(self._tokenizer.spell(token))
            return {"token": self._name(token), "logprob": logprob, "bytes": spelling}

        content = [
            entry(token, _finite(found.logprob))
            | {"top_logprobs": [entry(*each) for each in _top(found, self._body.num_logprobs)]}
            for token, _, found in scored
            if found
        ]
        return {"content": content, "refusal": None}

    def _score_prompt(self, tokens: Sequence[int], scores: Sequence[Logprobs]) -> list[Json | None]:
        """Write vLLM's `prompt_logprobs`: by token id, the prompt's own token first."""

        def entries(token: int, found: Logprobs) -> Json:
            ranked = {token: (_finite(found.logprob), found.rank)}
            for rank, (each, logprob) in enumerate(_top(found, self._body.prompt_logprobs), 1):
                ranked.setdefault(each, (logprob, rank))
            return {
                str(each): {"logprob": logprob, "rank": rank, "decoded_token": self._name(each)}
                for each, (logprob, rank) in ranked.items()
            }

        return [None, *map(entries, tokens[1:], scores)]

    def _name(self, token: int) -> str:
        """Name a token. Parts of characters are escaped as by OpenAI, or all would be one key."""
        spelling = self._tokenizer.spell(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def _top(logprobs: Logprobs, count: int | None) -> Iterator[tuple[int, float]]:
    return ((token, _finite(each)) for token, each in islice(logprobs.top.items(), count))


def _finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE
