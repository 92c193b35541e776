"""`kvtransfer demo`, installed from a git URL and away from the checkout."""

import os
import re
import sys
import sysconfig

import pytest

from tests.cluster import ROOT, Process
from tests.deploy.manifests import output

pytestmark = pytest.mark.deploy


def test_from_a_git_url(opened, model, tmp_path):
    """Of the last commit. This environment lends the requirements, since there is no network."""
    plain = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        return output(*command, cwd=tmp_path, env=plain)

    run(sys.executable, "-m", "venv", "--without-pip", venv := tmp_path / "venv")
    [own] = venv.glob("lib/*/site-packages")
    (own / "lent.pth").write_text(sysconfig.get_path("purelib"))
    install = "install", "--no-index", "--no-build-isolation", "--no-deps", "--ignore-installed"
    run(python := venv / "bin/python", "-m", "pip", *install, f"git+file://{ROOT}")
    for package in ("kvtransfer", "kvtransfer_services"):
        assert run(python, "-c", f"import {package} as p; print(p.__file__)").startswith(str(own))
    options = "--device=cpu", "--max-tokens=4", "--prompt=What is a lighthouse?", f"--model={model}"
    demo = opened(
        Process(["env", "-C", tmp_path, venv / "bin/kvtransfer", "demo", *options], plain)
    )
    assert demo.finish() == 0
    assert re.search(r"transport +local", demo.output)
    assert re.search(r"tokens +[1-9]\d* of", demo.output)
