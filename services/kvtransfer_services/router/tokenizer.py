"""Text and chats to token ids, and back."""

from collections.abc import Mapping, Sequence

import jinja2

# AutoTokenizer would import torch. This class reads the checkpoint's tokenizer.json as it is.
from transformers import PreTrainedTokenizerFast

from kvtransfer.errors import ConfigError
from kvtransfer.layout import Checkpoint
from kvtransfer_services.router.errors import FieldError
from kvtransfer_services.router.settings import TOKENIZER_FILES


class Tokenizer:
    """Safe to share among threads."""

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

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode`, the batch form releases the GIL, so a long prompt stalls no stream.
        [encoding] = self._codec.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        if not self._templates.chat_template:
            raise FieldError("messages", "the model has no chat template; use /v1/completions")
        try:
            text = self._templates.apply_chat_template(
                [dict(message) for message in messages], add_generation_prompt=True, tokenize=False
            )
        except jinja2.TemplateError as error:
            raise FieldError("messages", f"the chat template refuses messages: {error}") from None
        return self.encode(str(text), add_special_tokens=False)  # The template has written them.

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._codec.decode(tokens))
