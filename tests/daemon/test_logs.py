import json
import logging
import subprocess
import sys
from contextvars import copy_context

import pytest

from kvtransfer.rpc import tracing
from kvtransfer_services.daemon import logs
from tests.cluster import environment

HOSTILE = "a\n12:00:00 ERROR forged\r\x1b[2J\u2028\u202e%s é"


def lines(formatter):
    """Of a warning and its traceback, with a user's text in every place that it can reach."""
    tracing.adopt(HOSTILE)
    try:
        raise ValueError(HOSTILE)
    except ValueError:
        record = logging.LogRecord("kvtransfer", 30, "", 0, "got %s", (HOSTILE,), sys.exc_info())
    return formatter.format(record).splitlines()


def test_text_cannot_forge_a_line_or_drive_a_terminal():
    first, *rest = copy_context().run(lines, logs.TextFormatter(colour=False))
    assert first.endswith(r"] got a\n12:00:00 ERROR forged\r\x1b[2J\u2028\u202e%s é")
    assert " WARNING [a_12:00:00_ERROR_forged" in first
    assert rest and all(line.startswith("    ") and line.isprintable() for line in rest)


def test_json_is_one_object_on_one_line():
    [line] = copy_context().run(lines, logs.JsonFormatter("decode"))
    event = json.loads(line)
    assert (event["level"], event["daemon"], event["message"]) == (
        "warning",
        "decode",
        f"got {HOSTILE}",
    )
    assert event["traceback"].startswith("Traceback") and event["time"].endswith("+00:00")


@pytest.mark.parametrize("given", [HOSTILE, "x" * 1000])
def test_any_id_is_fit_for_a_header(given):
    context = copy_context()
    context.run(tracing.adopt, given)
    adopted = context[tracing.REQUEST_ID]
    assert adopted.isascii() and adopted.isprintable() and 0 < len(adopted) <= 128


def test_a_script_in_the_working_folder_cannot_replace_the_relays_modules(tmp_path):
    (tmp_path / "token.py").write_text("raise SystemExit('the wrong module')")
    arguments = ["store", "--port", "0", "--memory", "x", "--log-format", "json"]
    command = [sys.executable, "-P", "-m", "kvtransfer_services", *arguments]
    ended = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert ended.returncode == 2 and "--memory" in json.loads(ended.stderr)["message"]
