"""Turns text and chats into tokens, and tokens into text as they come, never taking text back."""

import math
import re
from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate

import jinja2

# AutoTokenizer would import torch. This class reads the checkpoint's tokenizer.json as it is.
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from kvtransfer import ConfigError
from kvtransfer.model.checkpoint import Checkpoint
from kvtransfer_services.router.http.responses import FieldError
from kvtransfer_services.router.settings import TOKENIZER_FILES

_LONG_BYTES = 1 << 20
_PIECE = 1 << 16
_TOKENS_PER_CUT = 64
"""Far more than cutting a text in two adds to its tokens."""

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
"""The byte for which each character of a byte-level BPE vocabulary stands."""
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_LONGEST_CHARACTER = 4
"""The most UTF-8 bytes, and so the most tokens, that one character takes."""
_MOST_PENDING = 4 * _LONGEST_CHARACTER


class TooLongError(Exception):
    """A prompt has more tokens than were allowed. The message says how many, if that is known."""


class Tokenizer:
    """A checkpoint's tokenizer and chat template. Safe to share among threads."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        folder = checkpoint.download(TOKENIZER_FILES)
        if not (folder / "tokenizer.json").is_file():
            raise ConfigError(f"{checkpoint.name} has no tokenizer.json, which the router needs")
        try:
            self._templates = PreTrainedTokenizerFast.from_pretrained(folder)
        except Exception as error:  # The tokenizers library raises nothing more specific.
            raise ConfigError(f"cannot load the tokenizer of {checkpoint.name}: {error}") from error
        self._codec = self._templates.backend_tokenizer
        # A tokenizer.json may ask for either, and a prompt must never be cut or padded unseen.
        self._codec.no_truncation()
        self._codec.no_padding()
        added = self._codec.get_added_tokens_decoder()
        self.special = frozenset(token for token in added if added[token].special)
        self.vocab_size = int(checkpoint.config.get("vocab_size") or len(self._templates))
        self.spell = cache(self._spell)

    def encode(
        self, text: str, most: float = math.inf, *, add_special_tokens: bool = True
    ) -> list[int]:
        """Encode a text. That takes 300 bytes a token, so a long one is first counted in pieces."""
        if len(text) > _PIECE and len(text.encode()) > max(most, _LONG_BYTES):
            for start in range(0, len(text), _PIECE):
                most -= len(self.encode(text[start : start + _PIECE])) - _TOKENS_PER_CUT
                if most < 0:
                    raise TooLongError
        # Unlike `encode`, the batch form releases the GIL, so a long prompt stalls no stream.
        [encoding] = self._codec.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def encode_chat(self, messages: list[dict[str, str]], most: float = math.inf) -> list[int]:
        if not self._templates.chat_template:
            raise FieldError("messages", "the model has no chat template; use /v1/completions")
        try:
            text = self._templates.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except jinja2.TemplateError as error:
            raise FieldError("messages", f"the chat template refuses messages: {error}") from None
        # The template has written the special tokens.
        return self.encode(str(text), most, add_special_tokens=False)

    def offsets(self, text: str) -> list[int]:
        """Find the character at which each of the text's tokens begins."""
        starts = (start for start, _ in self._codec.encode(text).offsets)
        return list(accumulate(starts, max))  # A token that was added at the end claims 0.

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        return str(self._codec.decode(tokens, skip_special_tokens=not special))

    def _spell(self, token: int) -> bytes:
        """Return a token's bytes, which need not be whole characters."""
        alone = self.decode([token], special=True)
        if "\N{REPLACEMENT CHARACTER}" not in alone:
            # Behind another, since some tokenizers drop the space before a text's first word.
            return self.decode([token, token], special=True)[len(alone) :].encode()
        piece = self._codec.id_to_token(token)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        is_byte_level = {*piece} <= {*_BYTE_OF}
        return bytes(map(_BYTE_OF.__getitem__, piece)) if is_byte_level else alone.encode()


class Detokenizer:
    """Decodes each token behind those before it, since it may be part of a character, and some
    tokenizers drop a text's first space. Special tokens have no text, unless `special` is set.

    tokenizers' `DecodeStream` raises on a broken character, or repeats the prompt: see the tests.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], special: bool = False) -> None:
        self._decode = partial(tokenizer.decode, special=special)
        self._hidden = frozenset() if special else tokenizer.special
        self._context = list(prompt[-_LONGEST_CHARACTER:])
        self._pending: list[int] = []
        if self._decode(self._context).endswith(_UNFINISHED):
            self._context = []
        self._shown = len(self._decode(self._context))
        """How many characters of the context and the pending tokens were given before."""

    def add(self, token: int) -> str:
        """Return the text that this token completes."""
        if token in self._hidden:
            return ""
        self._pending.append(token)
        text = self.rest()
        if text and not text.endswith(_UNFINISHED):
            self._context, self._pending = self._pending, []
            self._shown = len(self._decode(self._context))
            return text
        if len(self._pending) < _MOST_PENDING:
            return ""
        # Only the last character can still be finished. Holding all would cost ever more.
        self._context, self._pending = [], self._pending[-_LONGEST_CHARACTER:]
        self._shown = len(self._decode(self._pending)) - bool(text)
        return text[:-1]

    def rest(self) -> str:
        """Return the text that is still held back."""
        return self._decode(self._context + self._pending)[self._shown :]


class StopScanner:
    """Ends a text before its first stop string. Holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.stopped: str | None = None
        """The stop string that has ended the text."""

    def add(self, text: str, *, may_stop: bool = True) -> str:
        """Return the text that is now known to come before any stop."""
        if not self._stops:
            return text
        text = self.held + text
        if may_stop and (found := self._first_stop(text)):
            self.held, self.stopped = "", text[found]
            return text[: found.start]
        safe = next((at for at in range(len(text)) if self._may_begin(text[at:])), len(text))
        self.held = text[safe:]
        return text[:safe]

    def _first_stop(self, text: str) -> slice | None:
        """Find the stop that ends first, so token boundaries make no difference."""
        # A stop that lies wholly in the held text came too early to count.
        starts = ((text.find(s, max(len(self.held) - len(s) + 1, 0)), s) for s in self._stops)
        found = [(start + len(stop), start) for start, stop in starts if start >= 0]
        return slice(*reversed(min(found))) if found else None

    def _may_begin(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stops)
