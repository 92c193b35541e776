"""Has all of a model's layers share one layer's weights, so that seven of 8B fit on one GPU.

vLLM imports it for `--worker-extension-cls`. Each step still does the same arithmetic and reads as
many bytes, since one layer is several times the size of the GPU's cache.
"""

from vllm.model_executor.layers.linear import UnquantizedLinearMethod

_create_weights, _by_shape = UnquantizedLinearMethod.create_weights, {}


def _share_weights(method, layer, *arguments, **options):
    _create_weights(method, layer, *arguments, **options)
    layer.weight.data = _by_shape.setdefault(layer.weight.shape, layer.weight.data)


UnquantizedLinearMethod.create_weights = _share_weights


class Extension:
    """Adds nothing to a worker."""
