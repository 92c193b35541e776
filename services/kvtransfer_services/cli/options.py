"""Turns settings into a command's options: `block_size` is `--block-size`.

typer only splits the command line and prints the help. `kvtransfer.settings` reads every value.
"""

import inspect
from collections.abc import Callable
from inspect import Parameter
from keyword import iskeyword
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic import ConfigDict, Field, create_model
from pydantic.fields import FieldInfo

from kvtransfer.settings import (
    BaseSettings,
    Sources,
    Text,
    Word,
    flag,
    options_of,
    repeats,
    variable,
)
from kvtransfer_services.daemon.settings import DaemonSettings, TrustSettings
from kvtransfer_services.engine.settings import EngineSettings

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Json = Annotated[bool, Field(alias="json"), "Print one JSON object, and nothing else."]
Model = Annotated[Text, EngineSettings.model_fields["model"].description]
Revision = Annotated[str | None, EngineSettings.model_fields["revision"].description]
Device = Annotated[Word, EngineSettings.model_fields["device"].description]
_TYPED = "COMMANDLINE"
"""The source of a value that is not typer's default. Its enum is not public."""


def pick(*kinds: type[BaseSettings], only: str = "", omit: str = "") -> dict[str, FieldInfo]:
    """Return the options of those settings. `only` and `omit` list names, with spaces between."""
    return {
        name: field
        for kind in kinds
        for name, field in options_of(kind).items()
        if name in (only.split() or [name]) and name not in ("role", "trust", *omit.split())
    }


def add_commands(app: typer.Typer, *functions: Callable[..., None]) -> None:
    for function in functions:
        app.command(function.__name__.rstrip("_"), help=function.__doc__)(_command(function))


def _command(function: Callable[..., None]) -> Callable[..., None]:
    """Make a command of a function, whose parameters are settings with their help in `Annotated`.

    One that is positional-only is an argument. `given: Annotated[Sources, pick(...)]` stands for
    all of those options, and the function builds its settings from it.
    """
    parameters = dict(inspect.signature(function).parameters)
    shared = parameters.pop("given", None)
    arguments = [name for name, each in parameters.items() if each.kind is each.POSITIONAL_ONLY]
    declared: dict[str, Any] = {
        name: (each.annotation, ... if each.default is each.empty else each.default)
        for name, each in parameters.items()
    }
    config = ConfigDict(use_attribute_docstrings=False)  # Looking for them would double start-up.
    own = create_model(function.__name__, __base__=BaseSettings, __config__=config, **declared)
    options = (get_args(shared.annotation)[1] if shared else {}) | options_of(own)

    def run(context: typer.Context, **values: Any) -> None:
        typed = {
            key.rstrip("_"): value
            for key, value in values.items()
            if key in arguments or getattr(context.get_parameter_source(key), "name", "") == _TYPED
        }
        given = Sources(options, typed, lambda n: n.upper() if n in arguments else flag(n))
        with given.explaining():
            parsed = dict(given.build(own)) | ({"given": given} if shared else {})
            positional = [parsed.pop(name) for name in arguments]
            function(*positional, **parsed)

    run.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [Parameter("context", Parameter.KEYWORD_ONLY, annotation=typer.Context)]
        + [_parameter(name, field, name in arguments) for name, field in options.items()]
    )
    run.__annotations__ = {}
    return run


def _parameter(name: str, field: FieldInfo, is_argument: bool) -> Parameter:
    """Describe a setting to typer: as a switch, or else as text or a list of texts."""
    text = next((each for each in field.metadata if isinstance(each, str)), field.description)
    default = None if field.is_required() else field.default
    default = default and (default if repeats(field) else str(default))
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    metavar = "|".join(choices) or name.rpartition("_")[2].upper()
    if is_argument:
        info = typer.Argument(default or ..., metavar=metavar, help=text)
    else:
        text = f"{text}  [required]" if field.is_required() else text
        info = typer.Option(default or None, flag(name), metavar=metavar, help=text)
    kind = bool if field.annotation is bool else list[str] if repeats(field) else str
    key = f"{name}_" if iskeyword(name) else name
    return Parameter(key, Parameter.KEYWORD_ONLY, default=info, annotation=kind)


def invocation(settings: DaemonSettings) -> tuple[list[str], dict[str, str]]:
    """Return the arguments, and for secrets the variables, that give a child these settings."""
    arguments, token = [], settings.trust.token
    secrets = {variable("token"): token} if token else {}
    for name, field in pick(type(settings), TrustSettings).items():
        value = getattr(settings.trust if name in TrustSettings.model_fields else settings, name)
        if value is None or value == field.default:
            continue
        if not field.repr:
            secrets[variable(name)] = value
        elif value is True:
            arguments.append(flag(name))
        else:
            arguments += [f"{flag(name)}={each}" for each in (value if repeats(field) else [value])]
    return arguments, secrets
