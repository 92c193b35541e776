"""What a cache looks like, and how to derive that from a model's config. Needs no torch."""

from kvtransfer.layout.arrange import Part
from kvtransfer.layout.checkpoint import Checkpoint
from kvtransfer.layout.dtypes import dtype_name
from kvtransfer.layout.geometry import Group, Ints, KVLayout, Plane, Strides
from kvtransfer.layout.sharding import Sharding

__all__ = [
    "Checkpoint",
    "Group",
    "Ints",
    "KVLayout",
    "Part",
    "Plane",
    "Sharding",
    "Strides",
    "dtype_name",
]
