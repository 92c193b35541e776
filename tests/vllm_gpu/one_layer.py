"""Has all of Llama's layers share one layer's weights, so that seven instances of 8B fit one GPU.

vLLM imports it for `--worker-extension-cls`. Each step still does the same arithmetic and reads as
many bytes, since one layer is several times the GPU's cache.
"""

from vllm.model_executor.models import llama

_made = {}


def _shared(kind):
    def make(*, prefix, **options):
        name = prefix.rpartition(".")[2]
        if name not in _made:
            _made[name] = kind(prefix=prefix, **options)
        return _made[name]

    return make


for _name in ("MergedColumnParallelLinear", "QKVParallelLinear", "RowParallelLinear"):
    setattr(llama, _name, _shared(getattr(llama, _name)))


class Extension:
    """Adds nothing to a worker."""
