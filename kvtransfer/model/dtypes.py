"""The encodings that a plane may have."""

from kvtransfer.errors import LayoutError

SCALE_TILE = 128
"""DeepSeek's fp8 forms keep one float32 scale for this many values."""
DS_MLA_LATENT, DS_MLA_ROPE = 512, 64
"""The values in a row of "fp8_ds_mla": the latent in fp8, then its scales, then the key in bf16."""
DS_MLA_SCALES_END = DS_MLA_LATENT + 4 * DS_MLA_LATENT // SCALE_TILE
DS_MLA_BYTES = DS_MLA_SCALES_END + 2 * DS_MLA_ROPE

ITEMSIZE = {
    "float32": 4,
    "bfloat16": 2,
    "float16": 2,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "fp8_ds_mla": 1,
    "uint8": 1,
}
_ALIASES = {
    "fp32": "float32",
    "float": "float32",
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp8": "float8_e4m3fn",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
}


def dtype_name(dtype: object) -> str:
    """The canonical name of a torch dtype, or of a spelling such as "bf16"."""
    name = str(dtype).lower().removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in ITEMSIZE:
        raise LayoutError(f"dtype {dtype} is unknown; choose from {', '.join(ITEMSIZE)}")
    return name
