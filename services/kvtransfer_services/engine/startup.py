"""Starts the engine: completes and checks its settings, and then loads the model.

A setting that the user left open gets a default. One that the user set is kept, or refused by its
flag's name, before any weights are downloaded.
"""

import ctypes
import logging
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

import torch

from kvtransfer import ConfigError, KVLayout, LayoutError, PagedCache, host
from kvtransfer.layout import dtype_name
from kvtransfer.model.checkpoint import Checkpoint
from kvtransfer.model.families import parts_of
from kvtransfer.model.fingerprint import fields_of
from kvtransfer.model.weights import check_unchanged, stamp_weights
from kvtransfer_services.engine.models import weights
from kvtransfer_services.engine.models.config import ModelConfig
from kvtransfer_services.engine.models.decoder import Decoder
from kvtransfer_services.engine.models.rope import has_two_trained_lengths
from kvtransfer_services.engine.request import Limits
from kvtransfer_services.engine.runner import ModelRunner
from kvtransfer_services.engine.settings import EngineSettings

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_GIB = 1 << 30
# The pool takes a quarter of what the weights leave, so that a second worker fits on the device.
_POOL_SHARE = 4
_CPU_POOL_BYTES = _GIB
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

log = logging.getLogger(__name__)


class EngineLoader:
    """Creating one sizes the engine and names its KV, in `layout`. Only `load` takes memory."""

    def __init__(self, settings: EngineSettings) -> None:
        self._settings, self.device = settings, resolve_device(settings.device)
        self._checkpoint = Checkpoint.open(settings.model, settings.revision, settings.weights_id)
        config = self._checkpoint.config
        self.model = ModelConfig.parse(config, settings.max_model_len)
        self.dtype = self._dtype()
        # A cached prefix may end anywhere, so a layer with a window still keeps every token.
        parts = [replace(part, window=None) for part in parts_of(config, dtype_name(self.dtype))]
        layout = KVLayout.from_parts("", parts, block_size=settings.block_size)
        positions = self.model.rope.positions
        if (length := settings.max_model_len or self.model.max_position_embeddings) > positions:
            raise ConfigError(
                f"--max-model-len is {length}, but the model has {positions} positions; lower it"
            )
        self.num_blocks = self._num_blocks(length, layout.bytes_per_block)
        self.limits = self._limits(length)
        # Hashing can take minutes, so it comes after every refusal.
        hashed = not (self._checkpoint.commit or self._checkpoint.weights_id)
        self._stamps = stamp_weights(self._checkpoint.folder) if hashed else None
        self.layout = replace(layout, model=self._fingerprint(), config=fields_of(config))

    def load(self) -> tuple[ModelRunner, PagedCache]:
        """Load the weights, which must be those that were hashed, and allocate the KV pool."""
        settings, device, max_model_len = self._settings, self.device, self.limits.max_model_len
        if device.type == "cpu":
            _keep_freed_memory()
        model = Decoder(self.model)
        try:
            if settings.load_format == "dummy":
                weights.load_dummy(model, self.dtype, device)
            else:
                weights.load(model, self._checkpoint, self.dtype, device)
            if self._stamps is not None:
                check_unchanged(self._checkpoint.folder, self._stamps)
            cache = PagedCache.allocate(self.layout, blocks=self.num_blocks, device=device)
            with on_device(device):
                runner = ModelRunner(model, cache, settings.max_num_seqs, max_model_len)
        except torch.OutOfMemoryError as error:
            raise ConfigError(
                f"{device} ran out of memory; lower --num-blocks, or choose another --device"
            ) from error
        mib = self.num_blocks * self.layout.bytes_per_block / 2**20
        log.info(
            f"the KV pool on {device} has {self.num_blocks} blocks of {settings.block_size} tokens "
            f"({mib:.0f} MiB of {dtype_name(self.dtype)}); max_model_len is {max_model_len}; "
            f"threads: {torch.get_num_threads()}"
        )
        return runner, cache

    def _dtype(self) -> torch.dtype:
        if (name := self._settings.dtype) == "auto":
            # Many CPUs emulate 16-bit floats, and workers' defaults must agree whatever theirs do.
            name = "float32" if self.device.type == "cpu" else self._checkpoint.dtype
        with suppress(LayoutError, KeyError):
            return _DTYPES[dtype_name(name)]
        raise ConfigError(f"--dtype is {name}; choose from {', '.join(_DTYPES)}")

    def _num_blocks(self, wanted_len: int, block_bytes: int) -> int:
        settings, memory = self._settings, free_bytes(self.device)
        model_bytes = sum(map(torch.numel, Decoder(self.model).parameters())) * self.dtype.itemsize
        budget = (memory - model_bytes) // _POOL_SHARE
        if self.device.type == "cpu":
            budget = min(budget, _CPU_POOL_BYTES)
        per_request = -(-wanted_len // settings.block_size)
        useful = min(budget // block_bytes, per_request * settings.max_num_seqs)
        blocks = settings.num_blocks or max(useful, per_request if settings.max_model_len else 1)
        if model_bytes + (pool_bytes := blocks * block_bytes) > memory:
            raise ConfigError(
                f"the weights take {model_bytes / _GIB:.1f} GiB and the pool "
                f"{pool_bytes / _GIB:.1f} GiB, but {self.device} has {memory / _GIB:.1f} GiB free; "
                "lower --num-blocks or --max-model-len, or choose a smaller --dtype or --model"
            )
        return blocks

    def _limits(self, wanted_len: int) -> Limits:
        """Allow no request more than the pool holds, so that the longest one always fits."""
        settings, capacity = self._settings, self.num_blocks * self._settings.block_size
        if settings.max_model_len and wanted_len > capacity:
            raise ConfigError(
                f"--max-model-len is {wanted_len}, but --num-blocks {self.num_blocks} of "
                f"--block-size {settings.block_size} hold {capacity} tokens; "
                "lower the first or raise the second"
            )
        if (length := min(wanted_len, capacity)) < 2:
            raise ConfigError(
                "a request needs room for 2 tokens, and there is room for 1; "
                "raise --max-model-len or --num-blocks"
            )
        flag = "--num-blocks" if length < wanted_len else "--max-model-len"
        at_most = length == self.model.rope.positions
        remedy = "use a model with a longer context" if at_most else f"raise the worker's {flag}"
        return Limits(self.model.vocab_size, length, weights.eos_tokens(self._checkpoint), remedy)

    def _fingerprint(self) -> str:
        """Return the checkpoint's fingerprint, with a tag for each setting that changes the KV."""
        name = self._checkpoint.fingerprint
        if self._settings.load_format == "dummy":
            name += f"+dummy-{self.device.type}"
        if self.model.rope != ModelConfig.parse(self._checkpoint.config).rope:
            name += "+short-rope"
        if has_two_trained_lengths(self._checkpoint.config):  # The first release took the other.
            name += "+outer-length"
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


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else host.free_memory()


def _keep_freed_memory() -> None:
    """Stop glibc returning each layer's activations. The page faults cost a tenth of a prefill."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Make this the thread's current device. Triton and CUDA graphs always launch on that one."""
    return torch.cuda.device(device if device.type == "cuda" else -1)
