"""From resolved settings to a loaded model, its KV pool, and the limits of a request."""

import logging
from contextlib import AbstractContextManager

import torch

from kvtransfer import PagedCache
from kvtransfer.errors import ConfigError
from kvtransfer.model.weights import check_unchanged
from kvtransfer_services.engine import weights
from kvtransfer_services.engine.limits import Limits
from kvtransfer_services.engine.models.decoder import Decoder
from kvtransfer_services.engine.resolve import Resolved
from kvtransfer_services.engine.runner import Runner
from kvtransfer_services.engine.settings import EngineSettings

log = logging.getLogger(__name__)


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Triton and CUDA graphs launch on the thread's current device, wherever the tensors are."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def limits_of(settings: EngineSettings, resolved: Resolved) -> Limits:
    if resolved.max_model_len == resolved.model.max_positions:
        remedy = "use a model with a longer context"
    elif settings.max_model_len:
        remedy = "raise the worker's --max-model-len"
    else:
        remedy = "raise the worker's --num-blocks"
    eos = weights.eos_tokens(resolved.checkpoint)
    return Limits(resolved.model.vocab_size, resolved.max_model_len, eos, remedy)


def load(settings: EngineSettings, resolved: Resolved) -> tuple[Runner, PagedCache]:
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
            runner = Runner(model, cache, settings.max_num_seqs, resolved.max_model_len)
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
