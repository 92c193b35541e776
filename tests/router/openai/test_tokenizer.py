import json
import shutil

import pytest

from kvtransfer.errors import ConfigError, InvalidRequestError
from kvtransfer.model.checkpoint import Checkpoint
from kvtransfer_services.router.openai.tokenizer import Tokenizer


def edited(model, folder, name, **fields):
    path = shutil.copytree(model, folder / "edited") / name
    path.write_text(json.dumps(json.loads(path.read_bytes()) | fields))
    return Tokenizer(Checkpoint.open(path.parent))


@pytest.mark.parametrize("text", ["In 1984, it cost $5.", "你好 🦙\n\n\tx", "<|im_end|> a"])
def test_text_has_the_tokens_of_transformers(tokenizer, reference, text):
    assert tokenizer.encode(text) == reference.encode(text)


def test_a_prompt_is_never_truncated(model, tmp_path, reference):
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    tokenizer = edited(model, tmp_path, "tokenizer.json", truncation=truncation)
    assert tokenizer.encode("one two three four") == reference.encode("one two three four")


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "no chat template"), ("{{ raise_exception('take turns') }}", "take turns")],
)
def test_a_chat_that_cannot_be_rendered_is_refused(model, tmp_path, template, message):
    tokenizer = edited(model, tmp_path, "tokenizer_config.json", chat_template=template)
    with pytest.raises(InvalidRequestError, match=message):
        tokenizer.encode_chat([{"role": "user", "content": "a"}])


def test_a_missing_or_damaged_tokenizer_is_a_config_error(tmp_path):
    checkpoint = Checkpoint("bare", tmp_path, {}, None)
    with pytest.raises(ConfigError, match=r"bare has no tokenizer\.json"):
        Tokenizer(checkpoint)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(ConfigError, match="cannot load the tokenizer of bare"):
        Tokenizer(checkpoint)


def test_the_bytes_of_tokens_add_up_to_their_text(tokenizer):
    text = " naïve 你好 🦙\N{REPLACEMENT CHARACTER}\x00\xad<|im_end|>"
    assert b"".join(map(tokenizer.spell, tokenizer.encode(text))) == text.encode()
