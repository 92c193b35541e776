"""The settings mechanism of every command and of an engine's connector. It loads no torch.

A setting is a field of a `BaseSettings` class, and the field's docstring is its help. Its type
reads a value as people type it. `Sources` collects values from flags, keys, variables and a file.

Any error may call a setting by its flag. `Sources.explain` replaces the flag with the place that
the value really came from.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self, TypeVar, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

from kvtransfer.errors import ConfigError
from kvtransfer.model.fingerprint import check_weights_id
from kvtransfer.rpc.channel import PEER_TIMEOUT
from kvtransfer.rpc.trust import Address, Trust

LAST_PORT = 65_535
_NUMBER = r"([0-9]{1,18}(?:\.[0-9]+)?) ?"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600}
_MENTION = re.compile(r"(?<![\w'-])(?:--([a-z][a-z-]*)|KVTRANSFER_([A-Z_]+))")
_PASSWORD = re.compile(r"[^\s/'@]+:[^\s@]*@")
"""What precedes the host in a URL with credentials."""


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def variable(name: str) -> str:
    return f"KVTRANSFER_{name.removeprefix('--').replace('-', '_').upper()}"


def parse_size(text: str) -> int:
    """Return the bytes of "4GiB", Kubernetes' "4Gi", the decimal "500MB" or a plain number.

    pydantic's `ByteSize` does not know "Gi", and ignores whatever follows a size.
    """
    if match := re.fullmatch(_NUMBER + r"(?:([kmgt])(i?))?b?", text.strip().lower()):
        return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
    raise ConfigError(f"{text!r} is not a size; write one such as 4GiB or 500MB")


def _size(text: str) -> int:
    if (size := parse_size(text)) < 1_000_000:
        raise ValueError(f"that is only {size:,} bytes; write 1MB or more, such as 4GiB")
    return size


def _number(text: str) -> float | str:
    """Read a suffix as vLLM does: 4k is 4,000 and 4K is 4,096."""
    if match := re.fullmatch(_NUMBER + "([kmgtKMGT])", text):
        base = 1024 if match[2].isupper() else 1000
        return round(float(match[1]) * float(base ** " kmgt".index(match[2].lower())), 3)
    return text


def parse_seconds(text: str) -> float | str:
    match = re.fullmatch(f"{_NUMBER}({'|'.join(_SECONDS)})", text.lower())
    return float(match[1]) * _SECONDS[match[2]] if match else text


def _split(items: Sequence[str]) -> list[str]:
    """Split each item at its commas. An item with no parts gives a blank one, to be refused."""
    parts = ([part.strip() for part in item.split(",") if part.strip()] for item in items)
    return [part for each in parts for part in each or [""]]


def from_text(parse: Callable[[str], object]) -> BeforeValidator:
    """Apply `parse` to a value that is text. Numbers from Python or JSON need no parsing."""
    return BeforeValidator(lambda value: parse(value) if isinstance(value, str) else value)


def checked_by(check: Callable[[Any], object]) -> AfterValidator:
    """Keep a value unless `check` raises for it."""
    return AfterValidator(lambda value: (check(value), value)[1])


Integer = Annotated[int, Field(ge=0, le=1 << 40), from_text(_number)]
Rate = Annotated[float, Field(gt=0), from_text(_number)]
Count = Annotated[int, Field(ge=1, le=1 << 31), from_text(_number)]
Port = Annotated[int, Field(ge=0, le=LAST_PORT)]
SecondsOrZero = Annotated[float, Field(ge=0, le=86_400), from_text(parse_seconds)]
Seconds = Annotated[SecondsOrZero, Field(ge=0.001)]
Size = Annotated[int, Field(ge=1, le=1 << 56), from_text(_size)]
Text = Annotated[str, Field(min_length=1)]
Word = Annotated[Text, from_text(str.lower)]
Names = Annotated[Sequence[str], BeforeValidator(_split), from_text(lambda text: [text])]
Addresses = Annotated[
    Names, AfterValidator(lambda items: " ".join(items).lower().split() or list(items))
]

Host = Annotated[
    Text,
    Field(description="The address to listen on. Beyond loopback, needs a token or --insecure."),
]
Threads = Annotated[
    Annotated[Count, Field(le=1024)] | None, Field(description="CPU threads of each process.")
]
PeerTimeout = Annotated[
    Seconds, Field(description="Seconds of silence after which a peer is given up.")
]
StoreAddress = Annotated[
    str | None,
    checked_by(lambda text: text and Address.parse(text)),
    Field(description="A store's host:port."),
]
WeightsId = Annotated[
    str | None,
    checked_by(lambda name: check_weights_id(name, "--weights-id")),
    Field(description="Your name for these weights, in place of a commit or a folder's hash."),
]


class BaseSettings(BaseModel):
    """Frozen settings, checked when they are made. A bad value raises a ConfigError.

    A field with `repr=False` is a secret, which no error quotes.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,  # A process uses few of these classes.
    )

    @model_validator(mode="before")
    @classmethod
    def _require(cls, values: dict[str, Any]) -> dict[str, Any]:
        for name, field in options_of(cls).items():
            if field.is_required() and name not in values:
                raise ConfigError(f"{flag(name)} is required")
        return values

    @field_validator("*", mode="wrap")
    @classmethod
    def _parse(cls, value: Any, parse: Callable[[Any], Any], info: ValidationInfo) -> Any:
        field = cls.model_fields[key := str(info.field_name)]
        name = flag(field.alias or key)
        tidy = value.strip() if isinstance(value, str) else value
        if field.annotation is bool and tidy == "":
            tidy = False
        if get_origin(field.annotation) is Literal:
            tidy = str(tidy).lower()
        try:
            return parse(tidy)
        except ValidationError as error:
            rule = error.errors()[0]["msg"].removeprefix("Value error, ").partition(", unable")[0]
            shown = (str(tidy) or "empty") if field.repr else "not valid"
            problem = f"{name} is {shown}; {re.sub('^(Input|String) should', 'it must', rule)}"
        except ConfigError as error:
            problem = str(error) if name in str(error) else f"{name}: {error}"
        raise ConfigError(_PASSWORD.sub("***@", problem))

    def replace(self, **changes: Any) -> Self:
        return type(self)(**dict(self) | changes)


_Settings = TypeVar("_Settings", bound=BaseSettings)


class Sources:
    """The values that a user gave, and where each came from.

    What `given` lacks comes from KVTRANSFER_<NAME>, and then from the file that the option `config`
    names, if there is such an option. `spell` says what the user calls a name in `given`.
    """

    def __init__(
        self,
        options: Mapping[str, FieldInfo],
        given: Mapping[str, Any],
        spell: Callable[[str], str] = flag,
    ) -> None:
        if unknown := given.keys() - options.keys():
            known = ", ".join(options)
            raise ConfigError(f"{spell(min(unknown))} is unknown; the options are {known}")
        self._options, self._values = options, dict(given)
        self._origins = {each.name: variable(each.name) for each in fields(Trust)}
        for name, field in options.items():
            self._origins[name] = spell(name)
            if name not in given and (text := os.environ.get(variable(name))):
                self._values[name] = text.split() if repeats(field) else text
                self._origins[name] = variable(name)
        if path := self._values.get("config", "").strip():
            with self.explaining():
                self._take_file(path)

    def _take_file(self, path: str) -> None:
        for key, value in _read_config(path).items():
            name, origin = key.removeprefix("--").replace("-", "_"), f"key {key} of {path}"
            if name not in self._options.keys() - {"config"}:
                near = get_close_matches(name, self._options.keys() - {"config"}, n=1)
                hint = f"did you mean {near[0]}?" if near else "the keys are the options' names"
                raise ConfigError(f"{origin} is unknown; {hint}")
            items = value if isinstance(value, list) and repeats(self._options[name]) else [value]
            if not all(isinstance(item, str) for item in items):
                raise ConfigError(f"{origin} must be a plain value, as on the command line")
            if name not in self._values and value not in ("", "~", "null"):
                self._values[name], self._origins[name] = value, origin

    def build(self, kind: type[_Settings], **fixed: Any) -> _Settings:
        """Make settings from the values that they have fields for. Those in `fixed` win."""
        known = options_of(kind)
        return kind(**{name: v for name, v in self._values.items() if name in known} | fixed)

    def rename(self, message: str) -> str:
        """Call each setting that the message mentions by its origin."""

        def origin(found: re.Match[str]) -> str:
            return self._origins.get((found[1] or found[2]).lower().replace("-", "_"), found[0])

        return _MENTION.sub(origin, message)

    def explain(self, message: str) -> str:
        """Rename the settings, and add the origin of a value that is quoted without its name."""
        message, notes = self.rename(message), []
        for name, value in self._values.items():
            text, origin = str(value).strip(), self._origins[name]
            # A number may be there by chance, unless it is the port of an address.
            before = ":" if name.endswith("port") else r"(?<![\w./-])(?!\d+(?![\d.]))"
            quoted = text and re.search(rf"{before}{re.escape(text)}(?![\w-])", message)
            if quoted and self._options[name].repr and origin not in message:
                notes.append(f"{text} is from {origin}")
        return f"{message} ({', '.join(notes)})" if notes else message

    @contextmanager
    def explaining(self) -> Iterator[Self]:
        """Explain every ConfigError that leaves the block."""
        try:
            yield self
        except ConfigError as error:
            error.args = (self.explain(str(error)),)
            raise


def _read_config(path: str) -> dict[str, Any]:
    """Read a YAML or JSON file. Its values stay text, to be parsed as those of flags are."""
    import yaml

    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = yaml.load(file, yaml.BaseLoader) or {}
    except OSError as error:
        raise ConfigError(f"cannot read --config {path}: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError) as error:  # Its message may quote a secret.
        where = (
            f" at line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        )
        raise ConfigError(f"--config {path} is not valid YAML{where}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"--config {path} must have lines such as `port: 8000`")
    return content


def options_of(kind: type[BaseSettings]) -> dict[str, FieldInfo]:
    """Return the fields by the names that users know, which may be their aliases."""
    return {field.alias or name: field for name, field in kind.model_fields.items()}


def repeats(field: FieldInfo) -> bool:
    """Whether the setting is a list."""
    return get_origin(field.annotation) is Sequence


class TransportSettings(BaseSettings):
    """How a process moves KV. Workers, stores and engines' connectors all have these."""

    host: Host = "127.0.0.1"
    advertise_host: str | None = None
    """The host by which peers reach this process, if it is not --host."""
    transport: Word = "auto"
    """auto, local, ucx or zmq. auto takes the fastest that works."""
    ucx_devices: Annotated[str | None, from_text(lambda text: ",".join(_split([text])))] = None
    """The devices that ucx may use, such as mlx5_0:1,mlx5_1:1. By default, all."""
    nixl_backend: Text = "UCX"
    """What carries the ucx transport: UCX, or LIBFABRIC for AWS's EFA."""
    verify_checksums: bool = False
    """Compare all pulled KV with its source by checksum, on any transport."""
    threads: Threads = None

    def connector_options(self) -> dict[str, Any]:
        """Return the settings that are keywords of `Connector`, by the same names."""
        others = {"host", "weights_id", "store", "store_timeout"}
        return self.model_dump(include=set(TransferSettings.model_fields) - others)


class TransferSettings(TransportSettings):
    """How an engine loads, offers and stores KV, be it the embedded worker or a connector."""

    allow_lossy: bool = False
    """Accept KV whose conversion to this engine's dtype loses precision."""
    peer_timeout: PeerTimeout = PEER_TIMEOUT
    lease_ttl: Seconds = PEER_TIMEOUT
    """Seconds for which offered KV outlives the last renewal of its lease."""
    weights_id: WeightsId = None
    store: StoreAddress = None
    store_timeout: Seconds = 5.0
    """Seconds that a request may wait for the store."""
