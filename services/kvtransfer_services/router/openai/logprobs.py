"""The three shapes in which the API gives logprobs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from kvtransfer.client import Logprobs
from kvtransfer_services.router.http.responses import Json
from kvtransfer_services.router.openai.tokenizer import Tokenizer
from kvtransfer_services.router.openai.writer import Scored

_IMPOSSIBLE = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON cannot spell."""


@dataclass(frozen=True)
class Shapes:
    tokenizer: Tokenizer
    count: int
    """How many alternatives each token lists."""

    def completion(self, scored: Sequence[Scored]) -> Json:
        def top(token: int, logprobs: Logprobs) -> dict[str, float]:
            listed = dict(self._top(logprobs)) | {token: _finite(logprobs.logprob)}
            return {self._name(each): logprob for each, logprob in listed.items()}

        return {
            "tokens": [self._name(token) for token, _, _ in scored],
            "token_logprobs": [found and _finite(found.logprob) for _, _, found in scored],
            "top_logprobs": [found and top(token, found) for token, _, found in scored],
            "text_offset": [offset for _, offset, _ in scored],
        }

    def chat(self, scored: Sequence[Scored]) -> Json:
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
        """vLLM's `prompt_logprobs`: by token id, the prompt's own token first."""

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
        """Parts of characters are escaped as OpenAI does, or they would all be one key."""
        spelling = self.tokenizer.spell(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def _finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE
