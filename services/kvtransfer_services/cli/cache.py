"""`kvtransfer cache`: what a store holds, emptying it, and pinning prefixes in it."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvtransfer.errors import ConfigError, InvalidRequestError, KVTransferError
from kvtransfer.keys import Prompt
from kvtransfer.rpc.trust import Trust
from kvtransfer.settings import Sources, Text
from kvtransfer_services.cli.options import Json, add_commands, pick
from kvtransfer_services.daemon.logs import escape
from kvtransfer_services.daemon.settings import TrustSettings

if TYPE_CHECKING:
    from kvtransfer.client.store import StoreAdmin

_TRUST = pick(TrustSettings, omit="tls_mutual")
_Store = Annotated[Text, "The store's host:port."]
_Fingerprint = Annotated[Text, "A model's, as `cache list` shows it."]
_AnyFingerprint = Annotated[Text | None, "One model's, as `cache list` shows it. By default, all."]
_Tokens = Annotated[Path, "A JSON file: the prompt's token ids, or the answer of /tokenize."]
_Salt = Annotated[str, "The cache_salt of the requests, if they have one."]
_TIERS = "memory", "disk", "backend"
_UNNAMED = "(unnamed: format 1, until a get tells whose they are)"


def list_(
    given: Annotated[Sources, _TRUST],
    store: _Store,
    fingerprint: _AnyFingerprint = None,
    as_json: Json = False,
) -> None:
    """Show what a store holds of each model."""
    with _connect(given, store) as admin:
        models = [m for m in _models(admin) if fingerprint in (None, m["fingerprint"])]
    print(json.dumps({"models": models}) if as_json else _describe(models) or "Nothing is stored.")


def clear(
    given: Annotated[Sources, _TRUST],
    store: _Store,
    fingerprint: _AnyFingerprint = None,
    as_json: Json = False,
) -> None:
    """Delete one model's entries and pins, or every model's, from every tier."""
    with _connect(given, store) as admin:
        try:
            held = _models(admin)
        except KVTransferError:  # A backend cannot list what it holds. Clear what can be cleared.
            admin.clear(fingerprint)
            raise
        admin.clear(fingerprint)
    cleared = [each for each in held if fingerprint in (None, each["fingerprint"])]
    if fingerprint and not cleared:
        raise ConfigError(
            f"--fingerprint is {fingerprint!r}, and the store lists no such model; see "
            "`kvtransfer cache list`"
        )
    lines = [_describe(cleared), "Cleared."]
    if fingerprint and any(each["fingerprint"] is None for each in held):
        lines.append("Unnamed entries remain, and may be this model's. Clear all to remove them.")
    print(json.dumps({"cleared": cleared}) if as_json else "\n".join(filter(None, lines)))


def pin(
    file: _Tokens,
    /,
    given: Annotated[Sources, _TRUST],
    store: _Store,
    fingerprint: _Fingerprint,
    salt: _Salt = "",
    undo: Annotated[bool, "End the pins of the prompt and of its prefixes."] = False,
    as_json: Json = False,
) -> None:
    """Keep the stored prefix of a prompt, such as a system prompt, from being evicted."""
    prompt = Prompt(_read_tokens(file), salt=salt)
    with _connect(given, store) as admin:
        tokens = admin.pin(fingerprint, prompt, undo)
    if not (tokens or undo):
        raise InvalidRequestError(
            "the store has no prefix of that prompt; send it to an engine first. A prefix needs "
            "256 tokens"
        )
    done = f"{'Unpinned' if undo else 'Pinned'} {tokens:,} of {len(prompt):,} tokens."
    print(json.dumps({"tokens": tokens}) if as_json else done)


def _connect(given: Sources, store: str) -> "StoreAdmin":
    from kvtransfer.client.store import StoreAdmin

    options = given.build(TrustSettings).model_dump(exclude_unset=True)
    return StoreAdmin(store, Trust.from_environment(**options))


def _models(admin: "StoreAdmin") -> list[dict[str, Any]]:
    """List the models as `--json` shows them. What is not known is None."""
    return [
        {
            "fingerprint": model.fingerprint or None,
            "tiers": {
                tier: {
                    n: getattr(held, n) if held.HasField(n) else None for n in ("entries", "bytes")
                }
                for tier in _TIERS
                if tier in model.tiers and (held := model.tiers[tier]) is not None
            },
            "pinned_bytes": model.pinned_bytes,
        }
        for model in admin.models()
    ]


def _describe(models: list[dict[str, Any]]) -> str:
    from rich.filesize import decimal

    lines = []
    for model in models:
        lines.append(escape(model["fingerprint"] or _UNNAMED))
        for tier, held in model["tiers"].items():
            entries, size = held["entries"], held["bytes"]
            amount = "not counted" if size is None else f"{entries:,} entries, {decimal(size)}"
            lines.append(f"  {tier:8} {amount}")
        if model["pinned_bytes"]:
            lines.append(f"  {'pinned':8} {decimal(model['pinned_bytes'])}")
    return "\n".join(lines)


def _read_tokens(file: Path) -> list[int]:
    try:
        value = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"cannot read {file}: {getattr(error, 'strerror', error)}") from None
    tokens = value.get("tokens") if isinstance(value, dict) else value
    if not (isinstance(tokens, list) and all(type(t) is int and 0 <= t < 1 << 32 for t in tokens)):
        raise ConfigError(f'{file} must hold a list of token ids, or {{"tokens": [...]}}')
    return tokens


app = typer.Typer(help="List, clear or pin what a store holds.", no_args_is_help=True)
add_commands(app, list_, clear, pin)
