"""What a user may ask of the engine. `resolve.py` fills in what is left open."""

from dataclasses import dataclass

from kvtransfer.errors import ConfigError
from kvtransfer.model.fingerprint import check_weights_id
from kvtransfer_services.daemon.settings import check_range


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    model: str
    """A Hugging Face name or a folder."""
    revision: str | None = None
    weights_id: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    block_size: int = 16
    num_blocks: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int = 64
    max_num_batched_tokens: int = 2048
    load_format: str = "auto"
    threads: int | None = None

    def __post_init__(self) -> None:
        sizes = ("block_size", "num_blocks", "max_model_len", "max_num_seqs", "threads")
        check_range(self, *sizes, "max_num_batched_tokens", least=1)
        check_weights_id(self.weights_id, "--weights-id")
        if self.load_format not in ("auto", "dummy"):
            raise ConfigError(f"--load-format is {self.load_format}; choose auto or dummy")
