"""What is refused before traffic, and in which words."""

import sys

import pytest

from tests.cluster import Process, environment
from tests.sglang.instances import Instance
from tests.sglang.models import DEEPSEEK_KEYS
from tests.vllm import instances as vllm
from tests.vllm.models import MLA_OPTIONS, amend, write_mla

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(1200)]

WITHOUT_A_HOOK = """
from sglang.cli.main import main
from sglang.srt.disaggregation.prefill import PrefillBootstrapQueue
del PrefillBootstrapQueue.create_sender
main()
"""


def test_a_release_that_lacks_a_hook_does_not_start(llama):
    arguments = "serve", "--model-path", llama, "--disaggregation-transfer-backend", "kvtransfer"
    with Process([sys.executable, "-c", WITHOUT_A_HOOK, *arguments], environment()) as server:
        assert server.finish() == 1
        assert (
            "cannot hook sglang.srt.disaggregation.prefill.PrefillBootstrapQueue" in server.output
        )


@pytest.mark.parametrize(
    ("options", "settings", "words"),
    [
        ((), {"host": "0.0.0.0"}, "set KVTRANSFER_TOKEN"),
        (("--disaggregation-enable-kv-checksum",), {}, "does not support --disaggregation-enable"),
    ],
    ids=["beyond loopback", "an option"],
)
def test_a_refusal_in_the_scheduler_stops_the_server(llama, options, settings, words):
    with Instance(llama, "prefill", *options, **settings) as server:
        server.settle()
        assert server.finish() and words in server.output


def test_another_order_of_rope_channels_is_refused_by_name(tmp_path):
    model = amend(write_mla(tmp_path), **DEEPSEEK_KEYS, rope_interleave=False)
    prefill = vllm.Instance(model, "kv_producer", *MLA_OPTIONS)
    idle = {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"}  # Its CPU code fails on this order.
    decode = Instance(model, "decode", "--dtype", "float32", "--skip-server-warmup", env=idle)
    with vllm.started(prefill, decode), vllm.routing(model, prefill, decode) as router:
        assert router.states() == ["waiting", "waiting"]
        assert "convention rope_order is halves here and standard" in router.workers()[1]["reason"]
        assert router.http.get("/ready").status_code == 503
        assert router.http.post("/v1/completions", json={"prompt": "Hi"}).status_code == 503
        assert router.total("prefill", "requests_total") == 0
