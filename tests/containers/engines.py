"""Builds our `vllm` and `sglang` images, and says how the chart runs them on a CPU.

The makers' images need a registry and a GPU. So each is replaced by the Debian base, with the CPU
build that `make test-vllm` or `make test-sglang` installed as its system's packages.
"""

import os

from tests.cluster import ROOT
from tests.containers.docker import build_target, docker, import_tree
from tests.sglang import instances as sglang
from tests.vllm import instances as vllm

IMAGES = os.environ.get("IMAGES", "").split()
"""The Dockerfile's targets that this run tests beside `cpu`."""
_PACKAGES = "usr/local/lib/python3.11/dist-packages"
_LEFT_OUT = "*kvtransfer*", "pip", "pip-*", "mooncake*", "nixl_ep*", "*_router", "*_router-*"
_STEPS = """
FROM stand-in
RUN pip install --break-system-packages uv
RUN printf '#!/bin/sh\\nexec python3 -m {main} "$@"' | install /dev/stdin /usr/bin/{engine}
ENV UV_BREAK_SYSTEM_PACKAGES=1 UV_NO_INDEX=1 UV_OFFLINE=1 UV_FIND_LINKS=/wheels PYTHONPATH=/shims
"""
_MAINS = {"vllm": "vllm.entrypoints.cli.main", "sglang": "sglang.cli.main"}
_SGLANG_DECODE = [
    "--disaggregation-decode-retraction-backup=cpu_tensor",
    "--incremental-streaming-output",  # Or a chunk may have more token ids than logprobs.
]


def build_image(engine, clone):
    site = ROOT / f"build/{engine}/lib/python3.11/site-packages"
    assert site.exists(), f"make test-{engine} installs the engine"
    packages = [p.name for p in site.iterdir() if not any(map(p.match, _LEFT_OUT))]
    added = ["-C", site, f"--transform=s,^\\([^.]\\),{_PACKAGES}/\\1,S", *packages]
    if engine == "sglang":
        added += "-C", ROOT / "tests/sglang", "./shims/sgl_kernel.py", "./shims/sitecustomize.py"
    import_tree("stand-in", "base-gpu", *added)
    steps = _STEPS.format(engine=engine, main=_MAINS[engine])
    docker("build", f"--tag=makers:{engine}", "-", input=steps)
    build_target(clone, engine, **{f"{engine.upper()}_IMAGE": f"makers:{engine}"})


def values(engine):
    instance = {"vllm": vllm, "sglang": sglang}[engine].Instance
    env = dict(instance.ENVIRONMENT) | {
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
    }
    args = [*map(str, instance.OPTIONS), "--dtype=float32"]
    resources = {"requests": {"cpu": "100m"}}
    prefill = {"gpus": 0, "args": args, "env": env, "resources": resources}
    more = _SGLANG_DECODE * (engine == "sglang")
    return {"engine": engine, "prefill": prefill, "decode": prefill | {"args": args + more}}
