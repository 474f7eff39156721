"""The optimizers' arguments, and what each may be."""

import difflib
import math
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral, Real
from typing import Any, TypedDict, get_args

import torch
import torch.distributed as dist

from ..backends.choice import Backend
from ..sharding import Group

type ParamGroup = dict[str, Any]

# Below this an `lr` was meant for Adam.
SMALLEST_LR = 0.01

# A step has one step size, so these stand in every group and must be the same in all.
SHARED = ("safeguard", "warmup_steps", "max_step")


class BatchTarget:
    """A source of one target for each batch. A host's adapter asks it, and hands the value to the window."""


class Options(TypedDict, total=False):
    """The keyword arguments that all rules take."""

    target: float | BatchTarget
    safeguard: bool
    fresh: bool | None
    warmup_steps: int | None
    max_step: float | None
    weight_decay: float
    state_dtype: torch.dtype | str | None
    backend: Backend
    process_group: Group


def _number(value: Any) -> bool:
    return isinstance(value, float | Real) and not isinstance(value, bool) and math.isfinite(value)


def _fraction(value: Any) -> bool:
    one = value.numel() == 1 if isinstance(value, torch.Tensor) else _number(value)
    return one and bool(0 <= value < 1)


def _momentum(value: Any) -> bool:
    return value == "average" or _fraction(value)


def _lr(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, torch.Tensor) else _number(value) and value >= 0


def _betas(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and _momentum(value[0]) and _fraction(value[1])


_ALLOWED: dict[str, tuple[Callable[[Any], bool], str]] = {
    "lr": (_lr, "a number that is not negative"),
    "target": (
        lambda v: _number(v) or isinstance(v, BatchTarget),
        "a finite number, a Teacher or a Column (each batch's own target goes to step or backward)",
    ),
    "safeguard": (lambda v: isinstance(v, bool), "True or False"),
    "fresh": (lambda v: v is None or isinstance(v, bool), "True, False or None"),
    "muon": (lambda v: v is None or isinstance(v, bool), "True, False or None"),
    "warmup_steps": (
        lambda v: v is None or (_number(v) and v >= 0 and v == int(v)),
        "a whole number of steps, 0 or None",
    ),
    "max_step": (lambda v: v in (None, math.inf) or (_number(v) and v > 0), "a positive number or None"),
    "weight_decay": (lambda v: _number(v) and v >= 0, "a number that is not negative"),
    "momentum": (
        lambda v: not isinstance(v, torch.Tensor) and _momentum(v),
        'a number in [0, 1) or "average"',
    ),
    "betas": (_betas, 'two numbers in [0, 1), of which the first may be "average"'),
    "eps": (lambda v: _number(v) and v >= torch.finfo(torch.float32).tiny, "a positive number, such as 1e-8"),
    "num_samples": (lambda v: _number(v) and v > 0 and isinstance(v, Integral), "the data set's size"),
    "weight_step": (lambda v: _number(v) and v > 0, "a positive number"),
    "target_step": (lambda v: _number(v) and v > 0, "a positive number"),
    "state_dtype": (
        lambda v: v in (None, torch.int8, torch.bfloat16, torch.float32, torch.float64),
        "torch.int8, torch.bfloat16, torch.float32, torch.float64 or None (float16 has too small a range)",
    ),
    "backend": (lambda v: v in get_args(Backend), " or ".join(map(repr, get_args(Backend)))),
    "process_group": (
        lambda v: v is None or v == "local" or isinstance(v, dist.ProcessGroup),
        'a process group, "local" or None',
    ),
}


def check(values: ParamGroup, names: Iterable[str] | None = None) -> None:
    """Refuse a bad value for any of `names`, which are all in `values` by default."""
    for name in values if names is None else names:
        if name in _ALLOWED and not _ALLOWED[name][0](values[name]):
            raise ValueError(f"{name}={values[name]!r} is not valid: it must be {_ALLOWED[name][1]}.")


def refuse_unknown(owner: str, given: Iterable[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            advice = f"did you mean {close[0]!r}?" if close else f"remove it. It takes {', '.join(known)}."
            raise TypeError(f"{owner} has no argument {name!r}: {advice}")


def check_group(group: ParamGroup, first: ParamGroup, defaults: ParamGroup) -> None:
    """Refuse a parameter group that has a bad value, or that asks for what a group cannot have."""
    check(group, defaults)
    for name in SHARED:
        if group[name] != first[name]:
            raise ValueError(
                f"One parameter group has {name}={group[name]!r} and another {first[name]!r}. A step has "
                f"one step size: give {name} to the optimizer, not to a group."
            )
    for name in _ALLOWED.keys() & group.keys() - defaults.keys():
        raise ValueError(f"A parameter group of this optimizer cannot have its own {name}: remove it.")


def refuse_adam_lr(owner: str, lr: float, name: str = "lr") -> None:
    if lr < SMALLEST_LR:
        raise ValueError(
            f"{name}={lr:g} looks like an Adam learning rate. {owner} chooses its own step size and lr only "
            f"multiplies it: leave {name} at 1.0."
        )
