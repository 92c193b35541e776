"""A daemon's log: a line for each event, as text or as JSON, with its request's id."""

import json
import logging
import os
import re
import sys
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

from kvtransfer.rpc.tracing import REQUEST_ID

Format = Literal["text", "json"]
Level = Literal["debug", "info", "warning"]

# All that could end a line, or that a terminal would obey.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_TEXT_LINE = re.compile(r"[\d:]+ (?P<level>[A-Z]+) (?P<message>.*)")
_COLOURS = {logging.DEBUG: 2, logging.INFO: 32, logging.WARNING: 33}


def _escape(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


class _Text(logging.Formatter):
    def __init__(self, colour: bool) -> None:
        super().__init__()
        self._colour = colour

    def format(self, record: logging.LogRecord) -> str:
        level, request = record.levelname, REQUEST_ID.get()
        if self._colour:
            level = f"\x1b[{_COLOURS.get(record.levelno, 31)}m{level}\x1b[0m"
        message = f"[{request}] {record.getMessage()}" if request else record.getMessage()
        lines = [f"{self.formatTime(record, '%H:%M:%S')} {level} {_escape(message)}"]
        if record.exc_info:  # Indented, so that no text in an error passes for a line of ours.
            lines += map(_escape, self.formatException(record.exc_info).split("\n"))
        return "\n    ".join(lines)


class _Json(logging.Formatter):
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


def read(line: str) -> tuple[int, str] | None:
    """The level and the message of a line in either format, if it is one of ours."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        found = _TEXT_LINE.fullmatch(line) or json.loads(line)
        return logging.getLevelNamesMapping()[found["level"].upper()], found["message"]
    return None


def start(daemon: str, form: Format, level: Level) -> None:
    """Our own events from `level` up, and only the warnings of the libraries."""
    handler = logging.StreamHandler(sys.stderr)
    colour = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    handler.setFormatter(_Json(daemon) if form == "json" else _Text(colour))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    for package in ("kvtransfer", "kvtransfer_services"):
        logging.getLogger(package).setLevel(level.upper())
    if form == "json":  # Or these would write lines of their own making.
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
