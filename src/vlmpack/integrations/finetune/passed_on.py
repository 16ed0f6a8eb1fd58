"""The options that are fields of TRL's and PEFT's configs, checked against those."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import fields
from importlib.util import find_spec
from types import GenericAlias
from typing import Any, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from vlmpack.errors import SettingsError
from vlmpack.integrations.finetune.options import REWARDED
from vlmpack.options import refuse_unknown


def config_class(method: str) -> Any:
    import trl

    return getattr(trl, f"{method.upper()}Config")


def check_names(given: Collection[str], own: Collection[str]) -> None:
    """Before the data is read, when the method is not known yet."""
    theirs = (name for each in ("sft", "dpo", *REWARDED) for name in _types(config_class(each)))
    refuse_unknown(given, [*own, *theirs, *_lora_types()])


def sort_fields(given: Mapping[str, Any], method: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values for TRL's config and for `LoraConfig`, each in its field's type."""
    of_trl = _types(config_class(method))
    types = _lora_types() | of_trl
    for name in sorted(given.keys() - types.keys()):
        raise SettingsError(f"This run is {method.upper()}, which has no {name}. Leave it out.")
    typed = {name: _typed(name, types[name], value) for name, value in given.items()}
    return (
        {name: value for name, value in typed.items() if name in of_trl},
        {name: value for name, value in typed.items() if name not in of_trl},
    )


def _lora_types() -> dict[str, Any]:
    if find_spec("peft") is None:
        return {}
    import peft

    return _types(peft.LoraConfig)


def _types(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {field.name: hints[field.name] for field in fields(kind) if field.init}


def _typed(name: str, hint: Any, value: Any) -> Any:
    """A flag gives text, which may stand for a number, a JSON object or a list of one."""
    wrapped: Any = GenericAlias(tuple, hint)
    adapter = TypeAdapter(wrapped, config=ConfigDict(arbitrary_types_allowed=True))
    readings = [value, [value], *(["no"] if value is False else [])]  # YAML reads no as false
    if isinstance(value, str) and value.startswith("{"):
        with suppress(ValueError):
            readings.insert(0, json.loads(value))
    faults = []
    for reading in readings:
        try:
            return adapter.validate_python((reading,))[0]
        except ValidationError as error:
            faults.append(error.errors()[0]["msg"])
    raise SettingsError(f"{name} cannot be {value!r}. {faults[0]}.")
