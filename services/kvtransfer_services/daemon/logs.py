"""A daemon's log: a line for each event, as text or as JSON, with its request's id.

Native libraries such as gRPC write straight to the standard streams. In the JSON format those
streams lead to a relay, which is this module run as a program. It wraps each line in an object.
"""

import atexit
import json
import logging
import os
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import pairwise
from typing import IO, TextIO, cast

from kvtransfer.rpc.tracing import REQUEST_ID

ERROR_PREFIX = "error: "
RELAYED = "_KVTRANSFER_RELAYED"
"""A variable that says that a relay or the parent already wraps this process's stray lines."""

# All that could end a line, that a terminal would obey, or that has no UTF-8.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_TEXT_LINE = re.compile(r"[\d:]+ (?P<level>[A-Z]+) (?P<message>.*)")
_LEVELS = (r"I\d{4} ", logging.INFO), (rf"[EF]\d{{4}} |{ERROR_PREFIX}", logging.ERROR)
"""How a stray line may start. gRPC's start with their level's initial and the date."""
_COLOURS = {logging.DEBUG: 2, logging.INFO: 32, logging.WARNING: 33}


def escape(text: str, newline: str = r"\n") -> str:
    """Make anyone's text safe for a terminal. `newline` takes the place of each line break."""
    lines = (_CONTROL.sub(lambda found: ascii(found[0])[1:-1], line) for line in text.split("\n"))
    return newline.join(lines)


class TextFormatter(logging.Formatter):
    def __init__(self, colour: bool) -> None:
        super().__init__()
        self._colour = colour

    def format(self, record: logging.LogRecord) -> str:
        level, request = record.levelname, REQUEST_ID.get()
        if self._colour:
            level = f"\x1b[{_COLOURS.get(record.levelno, 31)}m{level}\x1b[0m"
        message = f"[{request}] {record.getMessage()}" if request else record.getMessage()
        line = f"{self.formatTime(record, '%H:%M:%S')} {level} {escape(message)}"
        if record.exc_info:  # Indented, so that no text in an error passes for a line of ours.
            line += escape(f"\n{self.formatException(record.exc_info)}", "\n    ")
        return line


class JsonFormatter(logging.Formatter):
    def __init__(self, daemon: str) -> None:
        super().__init__()
        self._daemon = daemon

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "daemon": self._daemon,
            "logger": record.name,
            "request_id": REQUEST_ID.get(),
            "message": record.getMessage(),
            "traceback": record.exc_info and self.formatException(record.exc_info),
        }
        return json.dumps({name: value for name, value in line.items() if value})


def wrap(daemon: str, line: str) -> str:
    """Return an object for a line that did not come through `logging`."""
    level = next((level for start, level in _LEVELS if re.match(start, line)), logging.WARNING)
    record = logging.LogRecord("stderr", level, "", 0, line.removeprefix(ERROR_PREFIX), (), None)
    return JsonFormatter(daemon).format(record)


def read(line: str) -> tuple[int, str] | None:
    """Return the level and the message of a line in either format, if it is one of ours."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        found = _TEXT_LINE.fullmatch(line) or json.loads(line)
        return logging.getLevelNamesMapping()[found["level"].upper()], found["message"]
    return None


def print_error(message: str, newline: str = r"\n") -> None:
    """Print the error that ends the program. Its options may not have been parsed."""
    daemon, *words = " ".join(sys.argv[1:]).replace("=", " ").lower().split() or [""]
    asked = [os.environ.get("KVTRANSFER_LOG_FORMAT", "").strip().lower()]
    asked += [value for name, value in pairwise(words) if name == "--log-format"]
    has_log = daemon in ("router", "prefill", "decode", "store", "up")
    as_json = asked[-1] == "json" and has_log and RELAYED not in os.environ
    line = ERROR_PREFIX + escape(message, newline)
    print(wrap(daemon, line) if as_json else line, file=sys.stderr)


def start(
    daemon: str,
    as_json: bool,
    level: str,
    rename: Callable[[str], str],
    streams: Sequence[int] = (1, 2),
) -> None:
    """Log our events from `level` up, and of the libraries' only warnings and errors.

    `rename` gives the settings in a warning the names that the user knows them by.
    """

    def name_origins(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            record.msg, record.args = rename(record.getMessage()), ()
        return True

    handler = logging.StreamHandler(sys.stderr)
    colour = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    handler.setFormatter(JsonFormatter(daemon) if as_json else TextFormatter(colour))
    handler.addFilter(name_origins)
    handler.setLevel(level.upper())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    for package in ("kvtransfer", "kvtransfer_services"):
        logging.getLogger(package).setLevel(level.upper())
    if as_json:
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        if RELAYED not in os.environ:
            handler.setStream(_relay(daemon, streams))


def _relay(daemon: str, streams: Sequence[int]) -> TextIO:
    """Lead those file descriptors to a relay, and return the real standard error.

    A thread would not do: it would lose the last words of a crash, and deadlock with a writer that
    holds the GIL. The relay has its own session, so no signal for the daemon ends it first.
    """
    command = [sys.executable, "-P", "-m", __name__, daemon]
    relay = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    real, os.environ[RELAYED] = os.dup(2), "1"
    with cast(IO[bytes], relay.stdin) as pipe:
        for stream in streams:
            os.dup2(pipe.fileno(), stream)

    @atexit.register
    def finish() -> None:
        sys.stdout.flush()
        for stream in streams:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        with suppress(subprocess.TimeoutExpired):  # A child of ours may still hold the pipe.
            relay.wait(2)

    return os.fdopen(real, "w")


if __name__ == "__main__":
    for raw in sys.stdin.buffer:
        if text := raw.decode(errors="replace").rstrip():
            os.write(2, f"{wrap(sys.argv[1], text)}\n".encode())
