import json
import sys
from dataclasses import dataclass

import pytest

from kvtransfer_services.cli import main


@dataclass(frozen=True)
class Ran:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def kvtransfer(monkeypatch, capsys):
    """Runs the program in this process, which has torch loaded already."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["kvtransfer", *map(str, arguments)])
        monkeypatch.setenv("COLUMNS", "200")
        with pytest.raises(SystemExit) as ended:
            main()
        return Ran(ended.value.code or 0, *capsys.readouterr())

    return run
