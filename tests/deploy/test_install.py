"""`kvtransfer demo`, installed away from the checkout."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.cluster import Process
from tests.deploy import image
from tests.deploy.manifests import Spec

pytestmark = pytest.mark.deploy

DEMO = ["demo", "--device=cpu", "--max-tokens=4", "--prompt=What is a lighthouse?"]


def check_demo(demo):
    assert demo.finish() == 0
    assert re.search(r"transport +local", demo.output)
    assert re.search(r"tokens +[1-9]\d* of", demo.output)


def test_from_the_wheel_in_the_image(runtime, model):
    shutil.copytree(model, runtime.volume("cache") / "model")
    variables, user, entry = image.settings("cpu")
    command = [*entry, *DEMO, "--model=/cache/model"]
    assert user != 0
    check_demo(runtime.start("demo", Spec("cpu", command, variables, {"/cache": ("cache", False)})))


def test_from_a_git_url(opened, model, tmp_path):
    """Of the last commit. The image lends the requirements, as nothing can be fetched here."""

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=plain, text=True)

    plain = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    run(sys.executable, "-m", "venv", "--without-pip", venv := tmp_path / "venv")
    [own], [lent] = (at.glob("lib/*/site-packages") for at in (venv, image.FOLDER / "cpu/venv"))
    (own / "lent.pth").write_text(str(lent))
    install = "install", "--no-index", "--no-build-isolation", "--no-deps", "--ignore-installed"
    run(python := venv / "bin/python", "-m", "pip", *install, f"git+file://{image.ROOT}")
    for package in ("kvtransfer", "kvtransfer_services"):
        assert run(python, "-c", f"import {package} as p; print(p.__file__)").startswith(str(own))
    command = ["env", "-C", tmp_path, venv / "bin/kvtransfer", *DEMO, f"--model={model}"]
    check_demo(opened(Process(command, plain)))
