"""A second plugin, for SGLang under test. It mends the CPU's attention, and can hold a prefill.

That attention has no MLA, and reads a window's pool at the rows of the other pool. The gate is
tests/vllm/gated.py's: "before 64" holds the batch that starts at that token.
"""

from tests.vllm import gated


def register():
    from sglang.srt.layers.attention.torch_native_backend import IdSpaceKind
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def hold(worker, batch, *_, **__):
        gated.hold({f"before {req.prefix_len}" for req in batch.reqs})

    def attend(original, backend, query, output, keys, values, rows, *more, **named):
        if backend.use_sliding_window_kv_pool and named["sliding_window_size"]:
            slid = backend.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, rows.flatten().long())
            rows = slid.view(rows.shape)
        return original(backend, query, output, keys, values, rows, *more, **named)

    latent = handlers.AttnForwardMethod.MLA
    handlers.AttentionBackendRegistry.register("torch_native", lambda *_: latent)
    forward = "sglang.srt.managers.tp_worker.TpModelWorker.forward_batch_generation"
    HookRegistry.register(forward, hold, HookType.BEFORE)
    native = "sglang.srt.layers.attention.torch_native_backend.TorchNativeAttnBackend"
    for mode in "extend", "decode":
        HookRegistry.register(f"{native}._run_sdpa_forward_{mode}", attend, HookType.AROUND)
