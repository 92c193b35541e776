import random
from types import SimpleNamespace

import pytest
import tokenizers
from tokenizers import decoders
from transformers import PreTrainedTokenizerFast

from kvtransfer.model.checkpoint import Checkpoint
from kvtransfer_services.router.openai.tokenizer import Detokenizer, StopScanner, Tokenizer


def written(tokenizer, prompt, tokens):
    detokenizer = Detokenizer(tokenizer, prompt)
    return "".join(map(detokenizer.add, tokens)) + detokenizer.rest()


def test_any_tokens_give_the_text_of_transformers(tokenizer, reference):
    draw = random.Random(0)
    # The low ids are special tokens and single bytes, which make broken characters too.
    pool = [*range(300), *reference.encode("你好 🦙 naïve words") * 20]
    for _ in range(300):
        prompt, tokens = (draw.choices(pool, k=draw.randint(1, 12)) for _ in range(2))
        expected = reference.decode(tokens, skip_special_tokens=True)
        assert written(tokenizer, prompt, tokens) == expected


def byte_fallback(tmp_path):
    """A tokenizer like Llama 2's, as the library's and as ours."""
    pieces = ["</s>", "▁a", "▁b", "▁", "<0xE2>", "<0x82>", "<0xAC>"]
    codec = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, []))
    steps = [decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    codec.decoder = decoders.Sequence([decoders.Replace("▁", " "), *steps])
    PreTrainedTokenizerFast(tokenizer_object=codec, eos_token="</s>").save_pretrained(tmp_path)
    return codec, Tokenizer(Checkpoint("pieces", tmp_path, {}, None))


def test_spaces_survive_a_tokenizer_that_strips_the_first(tmp_path):
    _, tokenizer = byte_fallback(tmp_path)
    assert written(tokenizer, [1], [2, 0, 1, 3, 2, 4, 5, 6, 4, 5, 6, 1]) == " b a  b€€ a"
    assert b"".join(map(tokenizer.spell, [1, 4, 5, 6, 0])) == " a€</s>".encode()


def until_first_stop(text, stops):
    for end in range(len(text) + 1):
        if ended := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(map(len, ended))], True
    return text, False


def test_a_stop_is_found_however_the_text_is_cut():
    draw = random.Random(0)

    def word(least):
        return "".join(draw.choices("abc", k=draw.randint(least, 4)))

    for _ in range(3000):
        stops, pieces = [word(1) for _ in range(draw.randint(0, 3))], [word(0) for _ in range(5)]
        scanner = StopScanner(stops)
        text = "".join(scanner.add(piece) for piece in pieces if not scanner.stopped)
        expected = until_first_stop("".join(pieces), stops)
        assert (text + scanner.held, bool(scanner.stopped)) == expected
        assert not scanner.stopped or scanner.stopped in stops


@pytest.mark.parametrize(("text", "shown"), [("one", "one"), ("one\n", "one"), ("\nA\nU", "\nA")])
def test_only_what_may_begin_a_stop_is_held_back(text, shown):
    assert StopScanner(["\nUser:"]).add(text) == shown


@pytest.mark.parametrize("piece", ["â", "\N{LATIN SMALL LETTER I WITH DIAERESIS}¿½", "ðŁ"])
def test_an_endless_run_of_broken_characters_is_streamed_at_a_flat_cost(
    tokenizer, reference, piece
):
    tokens = reference.convert_tokens_to_ids(list(piece)) * 200 + reference.encode("🦙 end")
    windows = []

    def decode(window, special):
        windows.append(len(window))
        return tokenizer.decode(window)

    watched = SimpleNamespace(decode=decode, special=tokenizer.special)
    assert written(watched, [50], tokens) == reference.decode(tokens)
    assert max(windows) < 32


def test_the_library_repeats_the_end_of_a_prompt_that_stops_inside_a_character(
    tokenizer, reference
):
    """This test and the next are why `Detokenizer` is not tokenizers' `DecodeStream`."""
    prompt = reference.encode("secret words") + reference.encode("🦙")[:1]
    [token] = reference.encode(" answer")
    assert written(tokenizer, prompt, [token]) == " answer"
    assert "words" in decoders.DecodeStream(prompt).step(reference.backend_tokenizer, token)


def test_the_library_raises_when_a_broken_character_follows_a_whole_one(tmp_path):
    codec, tokenizer = byte_fallback(tmp_path)
    tokens, stream = [4, 5, 6, 4, 1, 2], decoders.DecodeStream([1])
    text = written(tokenizer, [1], tokens)
    assert (text[0], text[-4:]) == ("€", " a b")
    with pytest.raises(Exception, match="Invalid prefix"):
        for token in tokens:
            stream.step(codec, token)
