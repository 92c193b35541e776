"""An instance takes most of a minute to start, so tests share them, each with its own prompts."""

import importlib.util
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.checkpoints import SMOLLM2
from tests.sglang.instances import CHUNK, RADIX, Instance
from tests.sglang.models import DEEPSEEK_KEYS
from tests.store.stores import start
from tests.vllm import instances as vllm
from tests.vllm.models import MLA_OPTIONS, amend, write_mla

if importlib.util.find_spec("sglang") is None:
    collect_ignore = ["test_identity.py", "test_pools.py"]


@pytest.fixture(scope="session")
def latent(tmp_path_factory):
    return amend(write_mla(tmp_path_factory.mktemp("latent")), **DEEPSEEK_KEYS)


@pytest.fixture(scope="session", params=["smol", "mla"])
def fleet(request, latent, tmp_path_factory):
    """One model's instances in float32, with pages of 1, 16, 4 and 8 tokens.

    `alone` has no role. It shares a store with `vllm`, which can take either role.
    """
    model, options = {"smol": (SMOLLM2, ()), "mla": (latent, MLA_OPTIONS)}[request.param]
    gate, exact = tmp_path_factory.mktemp("gate") / "gate", ("--dtype", "float32")
    with ExitStack() as stack:
        store = {"store": start(stack.enter_context, "--memory", "1GiB")[1], "store_timeout": 60}
        chunked, gated = ("--chunked-prefill-size", CHUNK), {"GATE": str(gate)}
        instances = {
            "prefill": Instance(model, "prefill", *exact, *chunked, env=gated, lease_ttl=5),
            "decode": Instance(model, "decode", *exact, "--page-size", 16),
            "radix": Instance(model, "decode", *exact, "--page-size", 4, RADIX),
            "alone": Instance(model, None, *exact, "--page-size", 8, **store),
            "vllm": vllm.Instance(model, "kv_both", *exact, *options, **store),
        }
        stack.enter_context(vllm.started(*instances.values()))
        yield SimpleNamespace(model=model, gate=gate, **instances)
