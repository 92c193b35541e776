"""A weight transfer backend for vLLM's CPU build, whose own backends need a GPU."""

from safetensors.torch import load_file
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.base import WeightTransferEngine


class EmbeddingFromFile(WeightTransferEngine):
    def update_weights(self, update_info):
        name, tensors = "model.embed_tokens.weight", load_file(update_info["path"])
        self.model.load_weights([(name, tensors[name])])

    def _nothing(self, *_):
        pass

    init_transfer_engine = start_weight_update = finish_weight_update = _nothing
    receive_weights = shutdown = _nothing


class Extension:
    """Naming it as `--worker-extension-cls` makes each rank import this module."""


WeightTransferEngineFactory.register_engine("file", EmbeddingFromFile)
