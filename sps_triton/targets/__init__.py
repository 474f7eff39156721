"""Where a batch's target comes from. Nothing here imports Transformers or Datasets until it is used."""

from collections.abc import Mapping

from .scoring.column import Column
from .scoring.job import score
from .source import LossSource
from .teachers.teacher import Teacher

__all__ = ["Column", "LossSource", "Teacher", "from_config", "score"]


def from_config[T](value: T) -> T | LossSource:
    """The `Teacher` of {"teacher": name} or the `Column` of {"column": name}. Other values pass through."""
    if not isinstance(value, Mapping):
        return value
    match {**value}:
        case {"teacher": str(name), **rest} if name and not rest:
            return Teacher(name)
        case {"column": str(name), **rest} if name and rest.keys() <= {"units"}:
            return Column(name, **rest)
    raise ValueError(
        f'"target": {dict(value)!r} is not valid: it must be a number, {{"teacher": "name-or-path"}} or '
        '{"column": "name"}, which may also have "units".'
    )
