"""The independent reference: a cache as a dictionary of cells, addressed one at a time.

It uses the address formula of docs/layouts.md and nothing of the planner.
"""

import itertools
import math
from dataclasses import replace

import numpy as np
import torch

from kvtransfer import KVLayout, PagedCache, Part, Sharding

POISON = 0xA5
ITEMSIZE = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1, "uint8": 1}
ORDERS = ["nhd", "hnd", "lbpnhd", "lbphnd", "lbhnpd", "lbnhpd", "blpnhd", "blphnd", "plbnhd"]


def cells(layout, tables, tokens, stop):
    """Yields ((layer, part, token, head), tensor, byte offsets) for each wanted cell held here."""
    for plane in layout.planes:
        group, size = layout.groups[plane.group], ITEMSIZE[plane.dtype]
        run, ranks = group.interleave, group.ranks
        within = np.add.outer(np.arange(plane.channels) * plane.strides.channel, np.arange(size))
        for token in [0][: len(tokens)] if group.state else tokens:
            if (token // run) % ranks != group.rank:
                continue
            if group.window and token <= stop - group.window:
                continue
            if group.chunk and token // group.chunk != stop // group.chunk:
                continue
            if (token + 1) % group.compression:  # A compressed row goes by its last token.
                continue
            row = ((token // (run * ranks)) * run + token % run) // group.compression
            block, slot = tables[plane.group][row // group.block_size], row % group.block_size
            for head in plane.heads:
                at = plane.offset + block * plane.strides.block + slot * plane.strides.slot
                at += (head - plane.heads.start) * plane.strides.head
                yield (plane.layer, plane.part, token, head), plane.tensor, at + within.ravel()


class Rank:
    """A poisoned pool with random block tables, and a host copy of what it should hold."""

    def __init__(self, rng, layout, tokens, device="cpu", shared=False):
        self.layout = layout
        needed = [math.ceil(tokens / group.block_size) for group in layout.groups]
        needed = [1 if group.state else n for n, group in zip(needed, layout.groups, strict=True)]
        blocks = max(needed) + 2
        self.tables = [rng.sample(range(blocks), n) for n in needed]
        pages = [planes[0].strides.block for planes in layout.tensors.values()]
        self.expected = [np.full(blocks * page, POISON, np.uint8) for page in pages]
        if shared:
            self.cache = PagedCache.allocate(layout, blocks, device)
        else:
            empty = [torch.empty(blocks, page, dtype=torch.uint8, device=device) for page in pages]
            self.cache = PagedCache(layout, empty)
        self.store()

    def expect(self, truth, tokens, stop):
        """Returns the bytes of those cells."""
        total = 0
        for key, tensor, offsets in cells(self.layout, self.tables, tokens, stop):
            self.expected[tensor][offsets] = truth.value(key, len(offsets))
            total += len(offsets)
        return total

    def store(self):
        for tensor, expected in zip(self.cache.tensors, self.expected, strict=True):
            tensor.copy_(torch.from_numpy(expected).view(tensor.shape))

    def fill(self, truth, tokens):
        self.expect(truth, range(tokens), tokens - 1)
        self.store()
        return self

    def is_as_expected(self):
        pairs = zip(self.cache.tensors, self.expected, strict=True)
        return all(np.array_equal(tensor.cpu().numpy().ravel(), want) for tensor, want in pairs)


class Truth:
    """Random bytes for every cell, the same on whichever rank asks."""

    def __init__(self, seed=0):
        self._cells, self._random = {}, np.random.default_rng(seed)

    def value(self, key, size):
        if key not in self._cells:
            self._cells[key] = self._random.integers(0, 256, size, np.uint8)
        return self._cells[key]


def gqa(layers=2, heads=2, channels=8, dtype="float32", window=None):
    return [
        Part(i, name, heads, channels, dtype, window=window) for i in range(layers) for name in "kv"
    ]


def mla(layers=2, channels=576, dtype="bfloat16"):
    return [Part(layer, "latent", 1, channels, dtype) for layer in range(layers)]


def rank_layouts(parts, sharding, **how):
    """The layouts of all ranks of one deployment."""
    return [
        KVLayout.from_parts("m", parts, sharding=sharding, rank=rank, **how)
        for rank in range(sharding.ranks)
    ]


def random_parts(rng):
    """GQA or MLA, perhaps with windows, an indexer's side cache or recurrent layers."""
    layers, dtype = rng.randint(1, 4), rng.choice(list(ITEMSIZE))
    channels = rng.choice([1, 3, 8, 16, 32, 72])
    if rng.random() < 0.35:
        parts = mla(layers, channels, dtype)
        for layer in range(layers if rng.random() < 0.3 else 0):
            parts.append(Part(layer, "indexer", 1, 16, "float8_e4m3fn", side="indexer"))
            parts.append(Part(layer, "indexer_scale", 1, 1, "float32", side="indexer"))
    else:
        parts = gqa(layers, rng.choice([1, 2, 3, 4, 6]), channels, dtype)
        if rng.random() < 0.3:
            window = rng.randint(1, 20)
            parts = [replace(p, window=window) if p.layer % 2 == 0 else p for p in parts]
    if rng.random() < 0.15:
        parts.append(Part(layers, "conv", 4, 6, dtype, state=True))
        parts.append(Part(layers, "ssm", 4, 16, "float32", state=True))
    return parts


def random_sparse_parts(rng):
    """Chunked or compressed layers, alone or beside any others."""
    parts, sizes = random_parts(rng), [2, 3, 4, 16, 50]
    kinds = [{rng.choice(["chunk", "compression"]): rng.choice(sizes)} for _ in range(2)]
    return [
        replace(part, **kinds[part.layer % 3], window=None)
        if part.layer % 3 < 2 and not part.state
        else part
        for part in parts
    ]


def random_ranks(rng, parts):
    """The layouts of all ranks of one random deployment."""
    layers = 1 + max(part.layer for part in parts)
    tp = rng.choice([1, 1, 2, 3, 4, 6])
    cuts = sorted(rng.sample(range(1, layers), min(rng.choice([0, 0, 1, 2]), layers - 1)))
    most = 1 if any(part.compression > 1 for part in parts) else tp
    sharding = Sharding(
        tp=tp,
        pp=tuple(b - a for a, b in itertools.pairwise([0, *cuts, layers])),
        dcp=rng.choice([d for d in range(1, most + 1) if tp % d == 0]),
        interleave=rng.choice([1, 1, 2, 3, 4, 16]),
    )
    order = rng.choice(ORDERS)
    how = {
        "block_size": rng.choice([1, 2, 3, 4, 5, 8, 16, 64]),
        "order": order,
        "transpose_k": not order.endswith("pd") and rng.random() < 0.2,
        "align": rng.choice([1, 1, 64, 100]),
    }
    return rank_layouts(parts, sharding, **how)
