import re
from types import SimpleNamespace

from rich.console import Console

from kvtransfer_services.cli.local import demo as command
from tests.cluster import Program

# SmolLM2 in float32: 30 layers, each with K and V for 3 heads of 64.
BYTES_PER_TOKEN = 30 * 2 * 3 * 64 * 4


def test_the_demo_answers_shows_what_moved_and_stops():
    with Program("demo", "--device", "cpu", "--max-tokens", 12) as demo:
        assert demo.finish() == 0
        assert not demo.family()
        output = demo.output

    def number(pattern):
        return float(re.search(pattern, output)[1].replace(",", ""))

    assert "Warming up" in output
    assert re.search(r"Answer\n.*green", output)
    assert re.search(r"transport +local", output)
    tokens = number(r"tokens +([\d,]+) of")
    assert 256 < tokens == number(r"tokens .* of ([\d,]+);") - 1
    assert number(r"bytes +([\d,]+)") == tokens * BYTES_PER_TOKEN
    assert number(r"speed +([\d.]+) GB/s") > 0


def test_an_answer_cannot_drive_the_terminal(capsys):
    chunk = {"choices": [{"delta": {"content": "[/a]\x1b[2J\nb"}}], "kv_transfer": {}}
    command._stream(Console(), SimpleNamespace(complete=lambda *_: [chunk]), "", 1)
    assert capsys.readouterr().out == "[/a]\\x1b[2J\nb\n"
