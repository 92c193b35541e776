"""DeepSeek-V4's caches, which vLLM's own classes declare. Rows lie where its kernels write them."""

import torch
from vllm.models.deepseek_v4 import attention, compressor, sparse_mla
from vllm.models.deepseek_v41 import compressor as later
from vllm.v1.attention.backends.mla import indexer, sparse_swa

from tests.vllm.backends import Rows, true_values
from tests.vllm.releases import as_vllms

WINDOW = 128


class _Planar(Rows):
    """A page has the values of all its rows, and then their scales."""

    PARTS = (576, 8)

    def get_attn_backend(self):
        return self.backend

    def write(self, view, slots, seeds):
        pages, size, at = view[:, 0].flatten(1), view.shape[2], 0
        blocks, rows = slots[:, None] // size, slots[:, None] % size
        for part, width in enumerate(self.PARTS):
            values = true_values(seeds, self.layer, part + self.head_dim, [0], width)[:, 0]
            pages[blocks, at + rows * width + torch.arange(width)] = values.to(view.dtype)
            at += size * width


class Latent(as_vllms(attention.DeepseekV4Attention), _Planar):
    backend, head_dim, kv_cache_dtype = sparse_mla.DeepseekV4FlashMLABackend, 512, "fp8_ds_mla"

    def __init__(self, layer, ratio):
        self.layer, self.compression, self.compress_ratio = layer, ratio, ratio


class Relayed(_Planar):
    """A later pipeline stage's copy of a latent. It has the spec, and knows nothing else."""

    backend, head_dim, compression = Latent.backend, 512, 4

    def __init__(self, layer):
        self.layer, self.get_kv_cache_config = layer, Latent(layer, 4).get_kv_cache_config


class Indexer(as_vllms(attention.DeepseekV4IndexerCache), _Planar):
    PARTS, backend, head_dim, dtype = (128, 4), indexer.DeepseekV4IndexerBackend, 132, torch.uint8
    compression = compress_ratio = 4

    def __init__(self, layer, config):
        self.layer, self.cache_config = layer, config.cache_config


class Recent(as_vllms(sparse_swa.DeepseekV4SWACache), _Planar):
    backend, head_dim, dtype = sparse_swa.DeepseekSparseSWABackend, 512, torch.uint8
    block_size, window, window_size = 64, WINDOW, WINDOW
    packed_bytes_per_token, packed_page_alignment, packed_block_stride_alignment = 584, 576, None

    def __init__(self, layer, config, replayed):
        self.layer, self.cache_config, self.bounded_replay = layer, config.cache_config, replayed

    def attends_from(self, step):
        return max(super().attends_from(step), step.request.replay_start)


class OpenRows(as_vllms(compressor.CompressorStateCache), _Planar):
    """The inputs of the rows that are not complete yet."""

    backend, dtype = compressor.CompressorBackend, torch.float32

    def __init__(self, layer, ratio, channels):
        self.layer, self.block_size = layer, 4 if ratio == 4 else 8
        self.window = self.sliding_window = 8 if ratio == 4 else 128
        self.head_dim = self.state_dim = channels * (4 if ratio == 4 else 2)
        self.PARTS = (self.state_dim,)


class Ring(as_vllms(later.CompressorStateCache), _Planar):
    """The same in V4.1: one block, written at a token's position modulo its size."""

    PARTS, backend, dtype = (1024,), later.CompressorBackend, torch.float32
    block_size, head_dim, state_dim = 8, 1024, 1024

    def __init__(self, layer):
        self.layer = layer

    def attends_from(self, step):
        return step.start - step.start % 4

    def slots(self, tokens, step):
        tokens = tokens[-self.block_size :]
        return tokens, step.table[0] * self.block_size + tokens % self.block_size


def v4(config, layer, rank, _):
    """Layers for an `Engine`: one without compression, two by 4 with an indexer, and one by 128."""
    name, ratio = f"model.layers.{layer}.attn", [0, 4, 128, 4][layer]
    caches = {f"{name}.swa_cache": Recent(layer, config, replayed=False)}
    if ratio:
        caches[name] = Latent(layer, ratio)
        caches[f"{name}.compressor.state_cache"] = OpenRows(layer, ratio, 512)
    if ratio == 4:
        caches[f"{name}.indexer.k_cache"] = Indexer(layer, config)
        caches[f"{name}.indexer.compressor.state_cache"] = OpenRows(layer, ratio, 128)
    return caches


def v41(config, layer, rank, _):
    """Layers with rings, and with windows that vLLM replays after a cache hit."""
    name = f"model.layers.{layer}.attn"
    caches = {f"{name}.swa_cache": Recent(layer, config, replayed=True)}
    if layer % 2:
        caches |= {name: Latent(layer, 4), f"{name}.compressor.state_cache": Ring(layer)}
    return caches
