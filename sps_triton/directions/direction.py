"""What the loops ask of a direction."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..formulas.primitives import Formula
from ..formulas.records import Group

type Options = Mapping[str, Any]
"""A parameter group, as torch keeps it."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Direction:
    """Formulas for one element or one block of them.

    `x` is the weight and `g` its gradient. `d` and `v` are the first and the second tensor of the state; in
    place of one that the direction does not keep, a loop may pass anything. `c` is what `prepare` returned.
    """

    state: tuple[str, ...]
    """The keys of the tensors that it keeps for each parameter: at most two."""
    normalised: bool
    """Whether each element of a step has a size of about η, whatever the gradient's scale."""
    read: Callable[[Options], Group]
    """Its numbers from a parameter group."""
    prepare: Formula
    """(group, move, t, real) → c, the coefficients of step `t` in the floating-point type `real`."""
    measure: Formula
    """(g, d, v, c) → the terms of Σ g²/D and Σ g·d. It stores nothing, so the step can still be skipped."""
    estimate: Formula
    """The same from `g` alone: a stand-in for the first term, and zero."""
    update: Formula
    """(x, g, d, v, c) → the new x, d and v."""
