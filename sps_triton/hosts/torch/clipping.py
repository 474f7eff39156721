"""Keeps clipping away from our gradients, whose norm the step divides by."""

from collections.abc import Iterable
from functools import cache
from typing import Any
from weakref import WeakSet

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from ...optim import PolyakOptimizer
from ..registry import Host, Original

HOST = Host("torch")
_WHY = "It leaves our gradients alone. Only `safeguard=False` needs this, and only that checks it."

_succeeded: WeakSet[Optimizer] = WeakSet()
"""Ours, whose parameters another optimizer has stepped since."""


def require(optimizer: PolyakOptimizer) -> None:
    if not optimizer.defaults["safeguard"]:
        HOST.require()


def clippable(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    """Those of `parameters` that no Polyak optimizer trains."""
    _follow_steps()
    owned = set().union(*(_held(ours) for ours in PolyakOptimizer.live if ours not in _succeeded))
    return [p for p in ([parameters] if isinstance(parameters, Tensor) else parameters) if id(p) not in owned]


def _held(optimizer: Optimizer) -> set[int]:
    lists = [getattr(optimizer, "stands_for", ()), *(group["params"] for group in optimizer.param_groups)]
    return {id(parameter) for parameters in lists for parameter in parameters}


@cache
def _follow_steps() -> None:
    def hand_over(stepping: Optimizer, *_: object) -> None:
        _succeeded.discard(stepping)
        rivals = [ours for ours in PolyakOptimizer.live if ours is not stepping and ours not in _succeeded]
        taken = _held(stepping) if rivals else set()
        _succeeded.update(ours for ours in rivals if not taken.isdisjoint(_held(ours)))

    register_optimizer_step_pre_hook(hand_over)


@HOST.patch("torch.nn.utils.clip_grad:_clip_grads_with_norm_", why=_WHY)
@HOST.patch("torch.nn.utils.clip_grad:clip_grad_value_", why=_WHY)
def _clip(original: Original[None], parameters: Tensor | Iterable[Tensor], *args: Any, **kwargs: Any) -> None:
    if not PolyakOptimizer.live:
        original(parameters, *args, **kwargs)
    elif others := clippable(parameters):
        original(others, *args, **kwargs)
