"""The released code, from this repository's history, to test upgrades against."""

import os
import subprocess
import sys
import tempfile
from functools import cache

from tests.cluster import ROOT

COMMIT = "3573815"


@cache
def _tree():
    folder = tempfile.TemporaryDirectory()
    archive = ["git", "-C", ROOT, "archive", COMMIT, "kvtransfer", "services", "tests"]
    found = subprocess.run(archive, capture_output=True, check=False)
    assert found.stdout, f"this test needs a clone that has commit {COMMIT}: {found.stderr}"
    subprocess.run(["tar", "-xC", folder.name], input=found.stdout, check=True)
    return folder


@cache
def released():
    """Variables under which Python imports the release, and not this tree."""
    root = _tree().name
    variables = {"PYTHONPATH": f"{root}:{root}/services", "PYTHONSAFEPATH": "1"}
    where = [sys.executable, "-c", "import kvtransfer; print(kvtransfer.__file__)"]
    assert root in subprocess.check_output(where, env=os.environ | variables, text=True)
    return variables
