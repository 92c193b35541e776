"""Describes where every byte of a cache lies. Needs no torch."""

from kvtransfer.layout.geometry import Group, Ints, KVLayout, Plane, Strides
from kvtransfer.layout.sharding import Sharding
from kvtransfer.model.dtypes import dtype_name
from kvtransfer.model.families import Part

__all__ = ["Group", "Ints", "KVLayout", "Part", "Plane", "Sharding", "Strides", "dtype_name"]
