"""A target as a JSON config or a command line writes it."""

from collections.abc import Mapping
from typing import Any

from .column import Column
from .teacher import Teacher

_KINDS = {"teacher": Teacher, "column": Column}


def from_config(value: Any) -> Any:
    """The `Teacher` of {"teacher": name} or the `Column` of {"column": name}. Other values pass through."""
    if not isinstance(value, Mapping):
        return value
    kind, name = next(iter(value.items()), (None, None))
    if len(value) != 1 or kind not in _KINDS or not (isinstance(name, str) and name):
        raise ValueError(
            f'"target": {dict(value)!r} is not valid: it must be a number, {{"teacher": "name-or-path"}} or '
            '{"column": "name"}.'
        )
    return _KINDS[kind](name)
