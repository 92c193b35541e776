"""The Dockerfile's cpu target without Docker: its steps, run in a sandbox on this system.

This system and this Python stand in for the base image, so the steps that would change the system
are left out. What the others write at the root is kept in build/image.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path
from string import Template

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "build" / "image"
_SYSTEM_STEPS = ("apt-get", "useradd", "install")
_WRITTEN = ("src", "dist", "venv")
_NOT_SHARED = ("dev", "proc", "run", "tmp", "base", "cache", "store", *_WRITTEN)


def steps(target):
    """The instructions of a stage, after those of the stages that it stands on."""
    text = re.sub(r"^#.*\n|\\\n", "", (ROOT / "deploy/Dockerfile").read_text(), flags=re.MULTILINE)
    stages, current = {}, []
    for word, rest in re.findall(r"^(\w+) (.*)", text, re.MULTILINE):
        if word == "FROM":
            base, _, name = rest.split()
            current = stages[name] = [*stages.get(base, ())]
        else:
            current.append((word, rest))
    return stages[target]


def settings(target):
    """The variables, the user's id and the entry point that a container of it starts with."""
    variables = {"PATH": "/base:/usr/local/bin:/usr/bin:/bin"}
    for word, rest in steps(target):
        if word == "ENV":
            pairs = shlex.split(Template(rest).substitute(variables))
            variables |= dict(pair.split("=", 1) for pair in pairs)
    last = dict(steps(target))
    user, entry = last.get("USER", "0"), json.loads(last.get("ENTRYPOINT", "[]"))
    return variables, int(user.partition(":")[0]), entry


def sandbox(stage, *, writable=False):
    """The start of a command that sees this system read-only, with the stage's folders added."""
    words = [shutil.which("bwrap"), "--die-with-parent", "--dev", "/dev", "--tmpfs", "/tmp"]
    shared = [path for path in Path("/").iterdir() if path.name not in _NOT_SHARED]
    for path in (*shared, sys.base_prefix):
        words += ["--ro-bind-try", path, path]
    words += ["--symlink", Path(sys.executable).resolve(), "/base/python"]
    for name in _WRITTEN:
        words += ["--bind" if writable else "--ro-bind", FOLDER / stage / name, f"/{name}"]
    return words


def _copy_context(folder):
    """As .dockerignore has it, where the last pattern that matches a path or its folder counts."""
    patterns = (ROOT / ".dockerignore").read_text().split()

    def ignored(path):
        matches = (p for p in patterns[::-1] if _matches(path.relative_to(ROOT), p.lstrip("!")))
        return not next(matches, "!").startswith("!")

    def ignore(parent, names):
        return [name for name in names if ignored(Path(parent, name))]

    shutil.copytree(ROOT, folder, ignore=ignore, dirs_exist_ok=True)


def _matches(path, pattern):
    parts = path.parts if pattern.startswith("**/") else path.parts[:1]
    return any(fnmatch(part, pattern.removeprefix("**/")) for part in parts)


def _build(stage):
    for name in _WRITTEN:
        (FOLDER / stage / name).mkdir(parents=True)
    # pip keeps this machine's index and certificates, and build arguments come from variables.
    variables = {**os.environ, "PYTHONPATH": "", "PATH": settings(stage)[0]["PATH"]}
    start = [*sandbox(stage, writable=True), "--proc", "/proc", "--ro-bind-try", "/run", "/run"]
    folder = "/"
    for word, rest in steps(stage):
        if word == "WORKDIR":
            folder = rest
        elif word == "COPY" and rest == ". .":
            _copy_context(FOLDER / stage / folder[1:])
        elif word == "COPY":
            source, pattern, into = re.fullmatch(r"--from=(\w+) /(\S+) /(\S+)/", rest).groups()
            found = list((FOLDER / source).glob(pattern))
            assert found, rest
            for path in found:
                shutil.copy(path, FOLDER / stage / into)
        elif word == "RUN" and rest.split()[0] not in _SYSTEM_STEPS:
            print("RUN", *rest.split(), flush=True)
            command = [*start, "--chdir", folder, "sh", "-c", rest]
            subprocess.run(command, env=variables, stdout=subprocess.DEVNULL, check=True)


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    _build("wheel")
    _build("cpu")
