"""A second plugin, for SGLang under test. It runs MLA on a CPU, and can hold a prefill at a gate.

The gate is tests/vllm/gated.py's: "before 64" holds the batch that starts at that token.
"""

from tests.vllm import gated


def register():
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def hold(worker, batch, *_, **__):
        gated.hold({f"before {req.prefix_len}" for req in batch.reqs})

    latent = handlers.AttnForwardMethod.MLA
    handlers.AttentionBackendRegistry.register("torch_native", lambda *_: latent)
    forward = "sglang.srt.managers.tp_worker.TpModelWorker.forward_batch_generation"
    HookRegistry.register(forward, hold, HookType.BEFORE)
