"""Starts the engine: `resolve` completes and checks its settings, and `load` loads the model.

A setting that the user left open gets a default. One that the user set is kept, or refused by its
flag's name, before any weights are downloaded.
"""

import ctypes
import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace

import torch

from kvtransfer import PagedCache, host
from kvtransfer.errors import ConfigError, LayoutError
from kvtransfer.layout import KVLayout, dtype_name
from kvtransfer.model.checkpoint import Checkpoint
from kvtransfer.model.families import parts_of
from kvtransfer.model.fingerprint import fields_of
from kvtransfer.model.hash_cache import Stamp
from kvtransfer.model.weights import check_unchanged, stamp_weights
from kvtransfer_services.engine.limits import Limits
from kvtransfer_services.engine.models import weights
from kvtransfer_services.engine.models.config import ModelConfig
from kvtransfer_services.engine.models.decoder import Decoder
from kvtransfer_services.engine.runner import ModelRunner
from kvtransfer_services.engine.settings import EngineSettings

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_GIB = 1 << 30
# The pool takes a quarter of what the weights leave, so that a second worker fits on the device.
_POOL_SHARE = 4
_CPU_POOL_BYTES = _GIB
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResolvedSettings:
    """The engine's settings, with every default filled in."""

    checkpoint: Checkpoint
    model: ModelConfig
    device: torch.device
    dtype: torch.dtype
    layout: KVLayout
    num_blocks: int
    max_model_len: int
    """The longest request. It is never more than the pool holds, so such a request always fits."""
    stamps: Mapping[str, Stamp] | None
    """The stamps of the weight files that were hashed. The same files must be loaded."""


def resolve(settings: EngineSettings) -> ResolvedSettings:
    device = resolve_device(settings.device)
    checkpoint = Checkpoint.open(settings.model, settings.revision, settings.weights_id)
    model = ModelConfig.parse(checkpoint.config, settings.max_model_len)
    dtype = _dtype(settings.dtype, device, checkpoint)
    # A cached prefix may end anywhere, so a layer with a window still keeps every token.
    parts = [replace(part, window=None) for part in parts_of(checkpoint.config, dtype)]
    layout = KVLayout.from_parts("", parts, block_size=settings.block_size)
    positions = model.max_position_embeddings
    if (wanted_len := settings.max_model_len or positions) > positions:
        raise ConfigError(
            f"--max-model-len is {wanted_len}, but the model has {positions} positions; lower it"
        )
    weight_bytes = sum(map(torch.numel, Decoder(model).parameters())) * _DTYPES[dtype].itemsize
    blocks = _num_blocks(settings, wanted_len, layout.bytes_per_block, weight_bytes, device)
    capacity = blocks * settings.block_size
    if (settings.max_model_len or 0) > capacity:
        raise ConfigError(
            f"--max-model-len is {wanted_len}, but --num-blocks {blocks} of --block-size "
            f"{settings.block_size} hold {capacity} tokens; lower the first or raise the second"
        )
    max_model_len = min(wanted_len, capacity)
    if max_model_len < 2:
        raise ConfigError(
            "a request needs room for 2 tokens, and there is room for 1; "
            "raise --max-model-len or --num-blocks"
        )
    # Hashing can take minutes, so it comes after every refusal.
    hashed = not (checkpoint.commit or checkpoint.weights_id)
    stamps = stamp_weights(checkpoint.folder) if hashed else None
    name = _fingerprint(settings, checkpoint, model, device)
    layout = replace(layout, model=name, config=fields_of(checkpoint.config))
    return ResolvedSettings(
        checkpoint, model, device, _DTYPES[dtype], layout, blocks, max_model_len, stamps
    )


def _fingerprint(
    settings: EngineSettings, checkpoint: Checkpoint, model: ModelConfig, device: torch.device
) -> str:
    """Return the checkpoint's fingerprint, with a tag for each setting that changes the KV."""
    name = checkpoint.fingerprint
    if settings.load_format == "dummy":
        name += f"+dummy-{device.type}"
    if model.rope != ModelConfig.parse(checkpoint.config).rope:
        name += "+short-rope"
    return name


def resolve_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device(name)
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    indexed = "cuda:0" if name == "cuda" else name
    if indexed not in gpus:
        raise ConfigError(f"--device is {name}, but torch finds only {', '.join(['cpu', *gpus])}")
    return torch.device(indexed)


def _dtype(name: str, device: torch.device, checkpoint: Checkpoint) -> str:
    if name == "auto":
        # Many CPUs emulate 16-bit floats, and two workers' defaults must agree whatever theirs do.
        name = "float32" if device.type == "cpu" else checkpoint.dtype
    with suppress(LayoutError):
        if dtype_name(name) in _DTYPES:
            return dtype_name(name)
    raise ConfigError(f"--dtype is {name}; choose from {', '.join(_DTYPES)}")


def _num_blocks(
    settings: EngineSettings, max_len: int, block_bytes: int, weights: int, device: torch.device
) -> int:
    memory = free_bytes(device)
    budget = (memory - weights) // _POOL_SHARE
    if device.type == "cpu":
        budget = min(budget, _CPU_POOL_BYTES)
    per_request = -(-max_len // settings.block_size)
    useful = min(budget // block_bytes, per_request * settings.max_num_seqs)
    blocks = settings.num_blocks or max(useful, per_request if settings.max_model_len else 1)
    if weights + blocks * block_bytes > memory:
        raise ConfigError(
            f"the weights take {weights / _GIB:.1f} GiB and the pool "
            f"{blocks * block_bytes / _GIB:.1f} GiB, but {device} has {memory / _GIB:.1f} GiB "
            "free; lower --num-blocks or --max-model-len, or choose a smaller --dtype or --model"
        )
    return blocks


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else host.free_memory()


def keep_freed_memory() -> None:
    """Stop glibc returning each layer's activations. The page faults cost a tenth of a prefill."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Make this the thread's current device. Triton and CUDA graphs always launch on that one."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def limits_of(settings: EngineSettings, resolved: ResolvedSettings) -> Limits:
    if resolved.max_model_len == resolved.model.max_position_embeddings:
        remedy = "use a model with a longer context"
    elif settings.max_model_len:
        remedy = "raise the worker's --max-model-len"
    else:
        remedy = "raise the worker's --num-blocks"
    eos = weights.eos_tokens(resolved.checkpoint)
    return Limits(resolved.model.vocab_size, resolved.max_model_len, eos, remedy)


def load(settings: EngineSettings, resolved: ResolvedSettings) -> tuple[ModelRunner, PagedCache]:
    """Load the weights, and allocate the KV pool."""
    model, device, blocks = Decoder(resolved.model), resolved.device, resolved.num_blocks
    try:
        if settings.load_format == "dummy":
            weights.load_dummy(model, resolved.dtype, device)
        else:
            weights.load(model, resolved.checkpoint, resolved.dtype, device)
        if resolved.stamps is not None:
            check_unchanged(resolved.checkpoint.folder, resolved.stamps)
        cache = PagedCache.allocate(resolved.layout, blocks=blocks, device=device)
        with on_device(device):
            runner = ModelRunner(model, cache, settings.max_num_seqs, resolved.max_model_len)
    except torch.OutOfMemoryError as error:
        raise ConfigError(
            f"{device} ran out of memory; lower --num-blocks, or choose another --device"
        ) from error
    log.info(
        "the KV pool on %s has %d blocks of %d tokens (%.0f MiB of %s); max_model_len is %d; "
        "threads: %d",
        device,
        blocks,
        settings.block_size,
        blocks * resolved.layout.bytes_per_block / 2**20,
        resolved.layout.planes[0].dtype,
        resolved.max_model_len,
        torch.get_num_threads(),
    )
    return runner, cache
