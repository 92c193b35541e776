"""transformers on the same model, device and dtype, in each setting that may be its best."""

import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kvtransfer_services.engine.settings import EngineSettings

# cuDNN plans each shape anew, and a cache that grows brings a new shape at every step.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Peer:
    def __init__(self, settings: EngineSettings, like: Tensor) -> None:
        self._device, kind = like.device, transformers.AutoModelForCausalLM
        revision = settings.revision or "main"
        self._model: Any
        if settings.load_format == "dummy":
            config = transformers.AutoConfig.from_pretrained(settings.model, revision=revision)
            with like.device:
                self._model = kind.from_config(config, dtype=like.dtype).eval()
        else:
            self._model = kind.from_pretrained(settings.model, revision=revision, dtype=like.dtype)
            self._model.to(like.device)

    @torch.inference_mode()
    def prefill(self, prompt: Sequence[int]) -> float:
        """Seconds to the first token."""
        began = time.perf_counter()
        output = self._model(torch.tensor([prompt], device=self._device), logits_to_keep=1)
        output.logits.argmax().item()
        return time.perf_counter() - began

    def settings(self, compiled: bool) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each one's name, and its options for `decode`."""
        yield "default", {}
        if self._device.type == "cuda" and getattr(self._model.config, "n_routed_experts", None):
            # For decode, `generate` copies each token's experts, which suits only small batches.
            self._model._optimize_model_for_decode = nullcontext
            yield "grouped_experts", {}
        if compiled:
            yield "compiled", {"cache_implementation": "static"}

    def decode(
        self, prompts: Sequence[Sequence[int]], count: int, options: dict[str, Any]
    ) -> float:
        """Seconds that `generate` takes for that many tokens after each prompt's first."""
        began: list[float] = []

        def start_clock(_: Tensor, scores: Tensor) -> Tensor:
            if not began:
                scores.max().item()
                began.append(time.perf_counter())
            return scores

        tokens = torch.tensor(prompts, device=self._device)
        options = options | {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        with nullcontext() if "cache_implementation" in options else sdpa_kernel(_BACKENDS):
            output = self._model.generate(
                tokens,
                attention_mask=torch.ones_like(tokens),
                max_new_tokens=count + 1,
                logits_processor=[start_clock],
                **options,
            ).tolist()
        assert len(output[0]) == len(prompts[0]) + count + 1
        return time.perf_counter() - began[0]
