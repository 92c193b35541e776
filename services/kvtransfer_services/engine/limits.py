"""Checks a request once, where it enters, and fills in what it left open. Pure."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvtransfer.client import Sampling
from kvtransfer.client.values import MAX_SAMPLES
from kvtransfer.errors import InvalidRequestError


def finish_reason(generated: Sequence[int], sampling: Sampling) -> str | None:
    if generated and generated[-1] in sampling.stop_token_ids:
        return "stop"
    return "length" if sampling.max_tokens and len(generated) >= sampling.max_tokens else None


def samples(sampling: Sampling, n: int) -> list[Sampling]:
    if not 1 <= n <= MAX_SAMPLES:
        raise InvalidRequestError(f"n is {n}; it must be from 1 to {MAX_SAMPLES}")
    return [replace(sampling, sample=sampling.sample + index) for index in range(n)]


@dataclass(frozen=True)
class Limits:
    """What a request must fit: the vocabulary and the longest context."""

    vocab_size: int
    max_model_len: int
    eos_tokens: tuple[int, ...]
    remedy: str
    """How this worker's max_model_len could be raised."""

    def check_prompt(self, tokens: Sequence[int], max_tokens: int = 0) -> None:
        if not tokens:
            raise InvalidRequestError("the prompt has 0 tokens; it needs 1 or more")
        if len(tokens) + max_tokens > self.max_model_len:
            output = f" and the output up to {max_tokens}" if max_tokens else ""
            raise InvalidRequestError(
                f"the prompt has {len(tokens)} tokens{output}, but max_model_len is "
                f"{self.max_model_len}; ask for fewer tokens, or {self.remedy}"
            )
        self._check_ids("the prompt", tokens)

    def complete(self, tokens: Sequence[int], sampling: Sampling) -> Sampling:
        """Return the sampling with its max_tokens and seed, and with EOS among its stop tokens."""
        room = self.max_model_len - len(tokens)
        max_tokens = sampling.max_tokens or max(room, sampling.min_tokens, 1)
        self.check_prompt(tokens, max_tokens)
        self._check_ids("stop_token_ids", sampling.stop_token_ids)
        self._check_ids("logit_bias", list(sampling.logit_bias))
        eos = () if sampling.ignore_eos else self.eos_tokens
        stops = {
            *sampling.stop_token_ids,
            *(token for token in eos if 0 <= token < self.vocab_size),
        }
        seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
        return replace(sampling, max_tokens=max_tokens, seed=seed, stop_token_ids=tuple(stops))

    def check_resumable(self, generated: Sequence[int], sampling: Sampling) -> None:
        self._check_ids("the answer so far", generated)
        if reason := finish_reason(generated, sampling):
            raise InvalidRequestError(
                f"the answer so far has {len(generated)} tokens and has already ended ({reason}); "
                "there is nothing to resume"
            )

    def _check_ids(self, where: str, tokens: Sequence[int]) -> None:
        for token in tokens:
            if not 0 <= token < self.vocab_size:
                raise InvalidRequestError(
                    f"{where} has token id {token}, but the vocabulary has {self.vocab_size} "
                    "tokens; use this model's tokenizer"
                )
