"""Keeps gradient clipping away from the parameters of a Polyak optimizer.

The step size divides by the squared norm of the gradient, so a gradient that is scaled by c inflates it by
up to 1/c². The step already bounds what a large gradient can do.
"""

import warnings
import weakref
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from ..versions import tested

_owners: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def protect(optimizer: Optimizer) -> None:
    """Leave this optimizer's gradients unclipped, until another one steps its parameters."""
    _install()
    _owners.add(optimizer)


def clippable(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    """Those of `parameters` that no Polyak optimizer trains."""
    given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    owned = set().union(*map(_parameter_ids, _owners))
    others = [parameter for parameter in given if id(parameter) not in owned]
    if len(others) < len(given):
        announce()
    return others


@cache
def announce() -> None:
    """Say once that clipping was asked for and is not applied."""
    warnings.warn(
        "Gradient clipping is not applied to the parameters of a Polyak optimizer: its step size already "
        "divides by the gradient's norm, and clipping would inflate it. Nothing needs to change.",
        stacklevel=1,
    )


def _parameter_ids(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def _hand_over(stepping: Optimizer, args: Any, kwargs: Any) -> None:
    rivals = [owner for owner in _owners if owner is not stepping]
    taken = _parameter_ids(stepping) if rivals else set()
    for owner in rivals:
        if not taken.isdisjoint(_parameter_ids(owner)):
            _owners.discard(owner)


def _sparing(clip: Callable[..., None]) -> Callable[..., None]:
    def clip_others(parameters: Tensor | Iterable[Tensor], *args: Any, **kwargs: Any) -> None:
        if not _owners:
            clip(parameters, *args, **kwargs)
        elif others := clippable(parameters):
            clip(others, *args, **kwargs)

    return clip_others


@cache
def _install() -> None:
    module = torch.nn.utils.clip_grad
    # Scripts bind these functions with `from ... import`, perhaps before this runs. Both are closures over
    # the real function, and replacing that reaches every such name.
    for wrapper in (module._clip_grads_with_norm_, module.clip_grad_value_):
        if wrapper.__code__.co_freevars != ("func",) or wrapper.__closure__ is None:
            raise RuntimeError(
                f"torch {torch.__version__} clips gradients in a way that sps-triton does not know, so it "
                f"cannot keep clipping from inflating the step: use torch {tested('torch')}, or update "
                "sps-triton."
            )
        cell = wrapper.__closure__[0]
        cell.cell_contents = _sparing(cell.cell_contents)
    register_optimizer_step_pre_hook(_hand_over)
