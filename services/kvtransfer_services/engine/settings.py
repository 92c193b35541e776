"""The embedded engine's settings. The engine's start-up fills in those that are left open."""

from typing import Annotated, Literal

from pydantic import Field

from kvtransfer.settings import Count, Threads, WeightsId, Word, from_text
from kvtransfer_services.daemon.settings import ModelSettings

_CountOrAuto = Annotated[
    Count | None, from_text(lambda text: None if text.lower() == "auto" else text)
]


class EngineSettings(ModelSettings):
    """The device, the KV pool and the limits of a batch."""

    weights_id: WeightsId = None
    device: Word = "auto"
    """auto, cpu, cuda or cuda:N."""
    dtype: Word = "auto"
    """auto, float32, bfloat16 or float16. auto is float32 on a CPU, else the model's."""
    block_size: Annotated[Count, Field(le=1 << 16)] = 16
    """Tokens in a KV block."""
    num_blocks: _CountOrAuto = None
    """Blocks in the KV pool. By default, sized from the device's memory."""
    max_model_len: _CountOrAuto = None
    """The most tokens of a prompt and its answer. By default, the model's."""
    max_num_seqs: Annotated[Count, Field(le=1 << 16)] = 64
    """The most sequences that run at once."""
    max_num_batched_tokens: Count = 2048
    """The most tokens computed in one step."""
    load_format: Literal["auto", "dummy"] = "auto"
    """dummy loads random weights."""
    threads: Threads = None
