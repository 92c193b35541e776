"""Damage to valid inputs. Most of it keeps the structure, so that it gets past the first check."""

import numpy as np
import xxhash
from google.protobuf.descriptor import FieldDescriptor as Field

_EDGES = [0, 1, 2, 3, 7, 255, 1 << 16, (1 << 31) - 1, 1 << 31, (1 << 32) - 1, 1 << 45, 1 << 62]
_EDGES += [(1 << 63) - 1, 1 << 63, (1 << 64) - 1, -1, -2, -(1 << 63)]
_TEXTS = [
    "",
    "uint8",
    "fp8",
    "float32",
    "fp8_ds_mla",
    "k",
    "\0",
    "\n",
    "é" * 300,
    "[::1]:1",
    "[:]:0",
]
_REALS = [0.0, -1.0, 1e-320, 0.5, 1e308, float("inf"), float("nan")]


def integer(rng, near):
    return rng.choice([rng.choice(_EDGES), near + rng.randint(-3, 3), near * 2, near // 2])


def raw(rng, data):
    data, at = bytearray(data), rng.randrange(len(data) + 1)
    match rng.randrange(5):
        case 0:
            del data[at : at + rng.choice([1, 8, len(data)])]
        case 1:
            data[at:at] = rng.randbytes(rng.choice([1, 8]))
        case 2:
            data += data[at:]
        case _ if at < len(data):
            data[at] ^= 1 << rng.randrange(8)
    return bytes(data)


def _packed(rng, data):
    """Many of our fields of bytes are arrays of int64."""
    if not data or len(data) % 8 or rng.random() < 0.3:
        return raw(rng, data)
    values = np.frombuffer(data, "<i8").tolist()
    at = rng.randrange(len(values))
    values[at] = integer(rng, values[at])
    return b"".join((value % (1 << 64)).to_bytes(8, "little") for value in values)


def _scalar(rng, field, value):
    match field.type:
        case Field.TYPE_BYTES:
            return _packed(rng, value)
        case Field.TYPE_STRING:
            return rng.choice([*_TEXTS, value[1:], value + "0"])
        case Field.TYPE_BOOL:
            return not value
        case Field.TYPE_DOUBLE | Field.TYPE_FLOAT:
            return rng.choice(_REALS)
    return integer(rng, value)


def _change(rng, message):
    field = rng.choice(list(message.DESCRIPTOR.fields))
    value = getattr(message, field.name)
    if field.message_type and field.message_type.GetOptions().map_entry:
        kind = field.message_type.fields_by_name["value"]
        key = rng.choice([*sorted(value), rng.choice(_TEXTS)])
        value[key] = _scalar(rng, kind, value[key])
    elif not hasattr(value, "extend"):
        if field.message_type:
            _change(rng, value)
        else:
            setattr(message, field.name, _scalar(rng, field, value))
    elif value:
        at = rng.randrange(len(value))
        match rng.randrange(8):
            case 0:
                del value[at]
            case 1:
                value.append(value[at])
            case _ if field.message_type:
                _change(rng, value[at])
            case _:
                value[at] = _scalar(rng, field, value[at])


def message(rng, original):
    changed = type(original).FromString(original.SerializeToString())
    for _ in range(rng.choice([1, 1, 2, 4])):
        try:
            _change(rng, changed)
        except ValueError:  # The value does not fit the field.
            continue
    return changed


def wire(rng, original):
    data = message(rng, original).SerializeToString()
    return raw(rng, data) if rng.random() < 0.25 else data


def sealed(body):
    """A data port's native message, with the right marker and checksum for its body."""
    return b"\0KV\1\0\0\0\0" + xxhash.xxh3_64_intdigest(body).to_bytes(8, "little") + body
