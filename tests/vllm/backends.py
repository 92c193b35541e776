"""vLLM's attention backends, as far as a CPU can run them: their specs, and how they write KV.

Their own code cuts a page into K and V. Only the CUDA kernel that it ends in is stood in for.
"""

import sys
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.model_executor.layers.attention.chunked_local_attention import (
    ChunkedLocalAttention,
    create_chunked_local_attention_backend,
)
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import get_kv_quant_mode

from tests.vllm.releases import as_vllms, attention_cache

HEAD_SIZE = 32
FP8 = torch.float8_e4m3fn

_ABSENT = [
    "flashinfer",
    *(f"flashinfer.{name}" for name in ("decode", "prefill", "utils", "cascade")),
]
sys.modules.update({name: mock.MagicMock(__spec__=None) for name in _ABSENT})
try:
    FLASHINFER = AttentionBackendEnum.FLASHINFER.get_class()
finally:
    for name in _ABSENT:
        del sys.modules[name]


def backend_of(name):
    return FLASHINFER if name == "FLASHINFER" else AttentionBackendEnum[name].get_class()


def true_values(seeds, layer, part, heads, channels):
    """`[tokens, heads, channels]` of small integers, which every dtype here holds exactly."""
    cell = torch.tensor(list(heads))[:, None] * 1009 + torch.arange(channels) + layer * 100_003
    mixed = (seeds[:, None, None] + cell * 7919 + part * 31) * 48271 % 2147483647
    return (mixed * 16807 % 2147483647 // 1024 % 15 + 1).to(torch.bfloat16)


def _scatter(key, value, key_cache, value_cache, slots, dtype, k_scale, v_scale):
    for new, cache, scale in ((key, key_cache, k_scale), (value, value_cache, v_scale)):
        if dtype == "fp8":
            new, cache = (new / scale).to(FP8).view(torch.uint8), cache.view(torch.uint8)
        cache[slots // cache.shape[1], slots % cache.shape[1]] = new


class Rows:
    """A cache with a row for each `compression` tokens."""

    window, compression = None, 1

    def attends_from(self, step):
        return max(step.start - self.window + 1, 0) if self.window else 0

    def slots(self, tokens, step):
        """Those of the tokens that end a row on this rank, and the slots of these rows."""
        rows, size = step.rows // self.compression, step.size // self.compression
        tokens = tokens[rows[tokens + 1] > rows[tokens]]
        return tokens, step.table[rows[tokens] // size] * size + rows[tokens] % size

    def forward(self, view, step):
        """Write the step's rows, and return whether those that it attends to were right."""

        def write(first, last):
            tokens, slots = self.slots(torch.arange(first, max(first, last)), step)
            if len(tokens):
                self.write(view, slots, step.seeds[tokens])

        # Writing the true KV of the tokens that it already has must change nothing.
        # Only its own blocks are compared, since pulls may be writing to others.
        own = torch.isin(torch.arange(len(view)) * step.pool // len(view), step.table)
        before = view[own].view(torch.uint8)
        write(self.attends_from(step), step.start)
        same = torch.equal(before, view[own].view(torch.uint8))
        write(step.start, step.stop)
        return same


class Attention(Rows):
    def __init__(self, backend, layer, heads, cache_dtype, window=None, isa="vec"):
        self.backend, self.layer, self.heads, self.window = backend, layer, heads, window
        self.kv_cache_dtype = self.cache_dtype = cache_dtype
        self._k_scale_float, self._v_scale_float = (0.5, 0.25) if cache_dtype == "fp8" else (1, 1)
        self._k_scale, self._v_scale = map(torch.tensor, (self._k_scale_float, self._v_scale_float))
        if backend.get_name() == "CPU_ATTN":
            self.isa = isa

    def get_attn_backend(self):
        return self.backend

    def get_kv_cache_spec(self, config):
        return attention_cache(
            self.window,
            block_size=config.cache_config.block_size,
            num_kv_heads=len(self.heads),
            head_size=HEAD_SIZE,
            dtype=torch.uint8 if self.cache_dtype == "fp8" else torch.bfloat16,
            kv_quant_mode=get_kv_quant_mode(self.cache_dtype),
        )

    get_kv_cache_config = get_kv_cache_spec

    def write(self, view, slots, seeds):
        key, value = (
            true_values(seeds, self.layer, part, self.heads, HEAD_SIZE) for part in (0, 1)
        )
        impl = mock.Mock(
            attn_type=AttentionType.DECODER,
            head_size=HEAD_SIZE,
            kv_cache_dtype=self.cache_dtype,
            cache_dtype=self.cache_dtype,
            fp8_dtype=FP8,
            kv_sharing_target_layer_name=None,
            is_kvcache_nvfp4=False,
            _is_per_token_head_quant=False,
            nvfp4_fa2=False,
        )
        update = self.backend.get_impl_cls().do_kv_cache_update
        kernels = {
            "reshape_and_cache_flash": _scatter,
            "triton_reshape_and_cache_flash": _scatter,
            "torch": SimpleNamespace(
                ops=mock.Mock(_C_cache_ops=mock.Mock(reshape_and_cache_flash=_scatter))
            ),
        }
        with mock.patch.dict(update.__globals__, kernels):
            update(impl, self, key, value, view, slots)


class Chunked(as_vllms(ChunkedLocalAttention), Attention):
    """Llama 4's local attention, in the place of `plain`."""

    head_size, kv_cache_torch_dtype = HEAD_SIZE, torch.bfloat16

    def __init__(self, plain, chunk):
        vars(self).update(vars(plain), attention_chunk_size=chunk, num_kv_heads=len(plain.heads))
        self.backend = create_chunked_local_attention_backend(plain.backend, chunk)

    def attends_from(self, step):
        return step.start - step.start % self.attention_chunk_size


class Drafter(Attention):
    """A DFlash drafter's window. It reads only what a token after the step attends to."""

    def get_kv_cache_config(self, config):
        spec = super().get_kv_cache_config(config).spec
        return managers.DFlashSlidingWindowManager.layer_config(spec, sliding_window=self.window)

    def attends_from(self, step):
        drafts = step.stop >= step.request.num_prompt_tokens
        return max(step.stop - self.window + 1, 0) if drafts else step.start


class Latent(as_vllms(MLAAttention), Attention):
    sliding_window, indexer, non_causal_multi_token_decode, head_size = None, None, False, 576
    topk_buffer_width, impl = None, SimpleNamespace(get_fp8_ds_mla_row_bytes=lambda: 656)

    def write(self, view, slots, seeds):
        row = true_values(seeds, self.layer, 0, [0], 576)[:, 0]
        if self.cache_dtype == "fp8":
            row = (row / self._k_scale).to(FP8).view(torch.uint8)
        elif self.cache_dtype == "fp8_ds_mla":
            scales = torch.tensor([0.5, 1, 2, 4]).expand(len(row), 4).contiguous()
            latent = (row[:, :512] / scales.repeat_interleave(128, 1)).to(FP8)
            parts = latent, scales, row[:, 512:].contiguous()
            row = torch.cat([part.view(torch.uint8) for part in parts], 1)
        view[slots // view.shape[2], 0, slots % view.shape[2]] = row


class Indexer(as_vllms(DeepseekV32IndexerCache), Rows):
    head_dim, dtype = 132, torch.uint8
    get_attn_backend = DeepseekV32IndexerCache.get_attn_backend

    def __init__(self, layer, config):
        self.layer, self.cache_config = layer, config.cache_config

    def write(self, view, slots, seeds):
        """At the byte offsets that vLLM's kernel computes."""
        pages, size = view[:, 0].flatten(1), view.shape[2]
        blocks, rows = slots[:, None] // size, slots[:, None] % size
        values = true_values(seeds, self.layer, 2, [0], 129)[:, 0]
        pages[blocks, rows * 128 + torch.arange(128)] = values[:, :128].to(FP8).view(torch.uint8)
        scales = values[:, 128:].float().view(torch.uint8)
        pages[blocks, size * 128 + rows * 4 + torch.arange(4)] = scales
