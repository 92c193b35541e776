"""Which encodings convert to which, and whether anything is lost."""

from kvtransfer.errors import IncompatibleLayoutsError
from kvtransfer.layout import Plane
from kvtransfer.model.dtypes import DS_MLA_BYTES, DS_MLA_LATENT, DS_MLA_ROPE

# Each of these keeps apart all values that its source does.
_LOSSLESS = {
    "bfloat16": {"float32"},
    "float16": {"float32"},
    "float8_e4m3fn": {"bfloat16", "float32"},
    "float8_e5m2": {"bfloat16", "float32"},
    "fp8_ds_mla": {"bfloat16", "float32"},
}


def values(plane: Plane) -> int:
    """Real values per head and token."""
    packed = (plane.dtype, plane.channels) == ("fp8_ds_mla", DS_MLA_BYTES)
    return DS_MLA_LATENT + DS_MLA_ROPE if packed else plane.channels


def needs_conversion(src: Plane, dst: Plane, allow_lossy: bool) -> bool:
    """Raises if `src` cannot become `dst`, or only with a loss that was not allowed."""
    if values(src) != values(dst):
        raise IncompatibleLayoutsError(
            f"{dst} has {values(src)} values per head at the source and {values(dst)} at the "
            "destination; describe the same model on both sides"
        )
    if (src.dtype, src.scale, src.channels) == (dst.dtype, dst.scale, dst.channels):
        return False
    change = f"{dst} is {_describe(src)} at the source and {_describe(dst)} at the destination"
    if any(_is_raw(plane) for plane in (src, dst)):
        raise IncompatibleLayoutsError(f"{change}, and its bytes cannot be converted")
    if not allow_lossy and not (dst.dtype in _LOSSLESS.get(src.dtype, ()) and dst.scale == 1):
        raise IncompatibleLayoutsError(
            f"{change}, and converting loses precision; use one dtype on both sides, "
            "or accept the loss with --allow-lossy (allow_lossy=True in Python)"
        )
    return True


def _is_raw(plane: Plane) -> bool:
    misshapen = plane.dtype == "fp8_ds_mla" and plane.channels != DS_MLA_BYTES
    return bool(plane.opaque) or plane.dtype == "uint8" or misshapen


def _describe(plane: Plane) -> str:
    return plane.dtype if plane.scale == 1 else f"{plane.dtype} with scale {plane.scale:g}"
