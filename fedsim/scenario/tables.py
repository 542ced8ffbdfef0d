"""The rules that all keys share: unknown keys, the range of numbers, choices, plug-ins and relative paths.

A value that breaks one is refused with a message that names its key.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    PlainSerializer,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import CoreSchema, core_schema

from fedsim.errors import InputError, suggest
from fedsim.scenario.passed import PassedObject, is_object
from fedsim.scenario.units import check_magnitude

_PLUGIN = re.compile(r"(.+\.py|[A-Za-z_][\w.]*):[A-Za-z_]\w*")


class Typed(str):
    """Text from a flag or an argument: as a path, it is relative to the working directory."""


def retype_text(value: Any, kind: type[str]) -> Any:
    """A copy in which all text has this type."""
    if isinstance(value, Mapping):
        return {key: retype_text(item, kind) for key, item in value.items()}
    if isinstance(value, list):
        return [retype_text(item, kind) for item in value]
    return kind(value) if isinstance(value, str) else value


def _folder(text: object, info: ValidationInfo) -> Path:
    from_file = isinstance(text, str) and not isinstance(text, Typed)
    return info.context["folder"] if from_file and info.context else Path.cwd()


def existing_path(text: object, info: ValidationInfo) -> Path:
    if not isinstance(text, str | Path):
        raise ValueError(f"{text!r} is not a path")
    path = (_folder(text, info) / Path(text).expanduser()).resolve()
    # A stored scenario opens even when its inputs have moved.
    if not path.exists() and not (info.context or {}).get("stored"):
        raise ValueError(f"{path} does not exist")
    return path


ExistingPath = Annotated[Path, BeforeValidator(existing_path), PlainSerializer(str)]


def as_list(value: object) -> Any:
    """One item may stand for a list."""
    return value if isinstance(value, list | tuple) else [value]


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


Count = Annotated[int, Field(ge=1), BeforeValidator(_not_boolean)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_boolean)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_not_boolean)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_boolean)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_key(cls, values: Any) -> Any:
        if isinstance(values, dict) and cls.model_config["extra"] == "forbid":
            for key in values:
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key {key!r}; {suggest(str(key), cls.model_fields)}")
        return values

    @field_validator("*")
    @classmethod
    def _check_magnitudes(cls, value: Any, info: ValidationInfo) -> Any:
        if not (info.context or {}).get("stored"):  # a run that was once made still opens
            items = (
                value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
            )
            for number in items:
                if isinstance(number, int | float):
                    check_magnitude(number, number)
        return value


def _locate_plugin(text: str, info: ValidationInfo) -> str:
    module, name = text.rsplit(":", 1)
    if module.endswith(".py"):
        return f"{existing_path(type(text)(module), info)}:{name}"
    beside = _folder(text, info) / f"{module}.py"
    return f"{beside.resolve()}:{name}" if beside.exists() else str(text)


class Plugin(Table):
    """The user's own object, as `module:Object`. Other keys become its keyword arguments."""

    model_config = ConfigDict(extra="allow")
    kind: Annotated[str, BeforeValidator(_locate_plugin)]
    _passed: "PassedObject | None" = PrivateAttr(None)

    @model_validator(mode="wrap")
    @classmethod
    def _take_object(cls, values: Any, handler: Any, info: ValidationInfo) -> Any:
        """An object in place of the name is kept, and the run folder gets its name."""
        if not isinstance(values, dict):
            return handler(values)
        kind = values.get("kind")
        passed = (info.context or {}).get("passed", {}).get(kind) if isinstance(kind, str) else None
        if is_object(kind):
            passed = PassedObject(kind)
            values = values | {"kind": passed.name}
        plugin = handler(values)
        plugin._passed = passed
        return plugin

    @property
    def passed(self) -> "PassedObject | None":
        return self._passed

    @model_validator(mode="after")
    def _plain_options(self) -> Self:
        # A plug-in may keep an option, and a checkpoint takes no subclass of str.
        options = self.model_extra or {}
        options.update(retype_text(options, str))
        return self


@dataclass(frozen=True)
class Choice:
    """Annotates a union of tables, each with a `kind`. A bare name stands for `{ kind = name }`.

    `path_kind` names the member that takes any other bare text as its `path`.
    """

    path_kind: str | None = None

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        members = get_args(source) or (source,)
        kinds = {
            kind: member
            for member in members
            if member not in (Plugin, type(None))
            for kind in get_args(member.model_fields["kind"].annotation)
        }

        names = ", ".join([*kinds, *["your own as module:Object"] * (Plugin in members)])

        def validate(value: Any, _inner: Any, info: ValidationInfo) -> Any:
            if isinstance(value, members):
                return value
            table = {"kind": value} if isinstance(value, str) or is_object(value) else value
            if Plugin in members and isinstance(table, dict) and is_object(table.get("kind")):
                return Plugin.model_validate(table, context=info.context)
            if isinstance(table, dict) and "kind" not in table and self.path_kind and "path" in table:
                table = {**table, "kind": self.path_kind}
            if not isinstance(table, dict) or not isinstance(kind := table.get("kind"), str):
                raise ValueError(f'give a name or {{ kind = "name", ... }}; the names are {names}')
            if (name := kind.strip().lower()) in kinds:
                return kinds[name].model_validate({**table, "kind": name}, context=info.context)
            if Plugin in members and _PLUGIN.fullmatch(kind):
                return Plugin.model_validate(table, context=info.context)
            looks_like_path = re.search(r"[./\\]", kind) or (_folder(kind, info) / kind).exists()
            if self.path_kind and looks_like_path:
                # An override of one option leaves a bare path in the place of the kind.
                table = {"path": kind, **table, "kind": self.path_kind}
                return kinds[self.path_kind].model_validate(table, context=info.context)
            raise ValueError(f"unknown kind {kind!r}; {suggest(kind, kinds) if kinds else f'name {names}'}")

        return core_schema.with_info_wrap_validator_function(validate, handler(source))

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> Any:
        return {"anyOf": [{"type": "string"}, handler(schema)]}


T = TypeVar("T", bound=Table)


def validate(
    table: type[T],
    values: object,
    origin: str,
    folder: Path,
    stored: bool = False,
    passed: Mapping[str, PassedObject] | None = None,
) -> T:
    """Check the values of one file, and name the first wrong key."""
    try:
        return table.model_validate(
            values, context={"folder": folder, "stored": stored, "passed": passed or {}}
        )
    except ValidationError as error:
        first = error.errors()[0]
        key = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in first["loc"])
        if first["type"] == "value_error":
            problem = str(first["ctx"]["error"])
        elif first["type"] == "missing":
            problem = "is required"
        elif first["type"] == "model_type":
            problem = f"should be a table, not {first['input']!r}"
        else:
            problem = f"{first['msg'].removeprefix('Input ')}, not {first['input']!r}"
        raise InputError(": ".join(part for part in (origin, key.lstrip("."), problem) if part)) from None
