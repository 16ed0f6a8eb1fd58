"""Check what a training loop hands to a Recorder, and put it in plain form."""

import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from vlmpack.audit.log_format import SampleId
from vlmpack.errors import SettingsError


def plain_ids(ids: Any) -> list[SampleId]:
    """The ints and strings in any nesting of sequences, arrays and tensors."""
    if isinstance(ids, np.ndarray) and ids.dtype.kind in "iu":
        return list(ids.ravel().tolist())
    if hasattr(ids, "tolist"):
        ids = ids.tolist()
    if isinstance(ids, str | os.PathLike):
        return [str(ids)]
    if type(ids) is int:
        return [ids if -(2**63) <= ids < 2**64 else str(ids)]  # JSON readers round wider ones
    if isinstance(ids, Mapping):
        raise SettingsError(
            f"Sample ids are needed, not a mapping with the keys {list(ids)[:8]}. Pass its "
            'column of ids, such as batch["id"].'
        )
    if not isinstance(ids, Iterable) or isinstance(ids, bytes):
        raise SettingsError(
            f"A sample id must be an int or a string, not the {type(ids).__name__} {ids!r:.40}. "
            "Convert the ids first."
        )
    return [sample for part in ids for sample in plain_ids(part)]


def whole_number(name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = -1
    if not 0 <= number < 2**62:
        raise SettingsError(f"{name} must be a whole number from 0 up, not {value!r}.")
    return number


def label(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise SettingsError(f"{name} must be a string, not {value!r}.")
    return str(value)
