"""Checks a saved state as a whole, and only then gives it to the parameters."""

from __future__ import annotations

from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .state import new_state

if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping

    from .engine import Engine


@contextmanager
def own_restore(optimizer: Engine) -> Iterator[None]:
    """Inside this, torch's `load_state_dict` leaves the state of each parameter to us."""
    restored: dict[Tensor, dict[str, Tensor]] = {}

    def take_state(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        restored.update(_restored(optimizer, saved))
        return {**saved, "state": {}}

    # As hooks, these run after a user's that adapt the dict, and before a user's that read the result.
    with (
        optimizer.register_load_state_dict_pre_hook(take_state),
        optimizer.register_load_state_dict_post_hook(
            lambda _: optimizer.state.update(restored), prepend=True
        ),
    ):
        yield


@torch.no_grad()
def _restored(optimizer: Engine, saved: Mapping[str, Any]) -> dict[Tensor, dict[str, Tensor]]:
    groups, keys = saved["param_groups"], optimizer.STATE_KEYS
    for group in groups:
        optimizer.tracker.check(group)
    sizes = [[len(group["params"]) for group in side] for side in (groups, optimizer.param_groups)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"The saved groups have {sizes[0]} parameters and this optimizer's have {sizes[1]}: build it "
            "with the same groups as the one that was saved."
        )
    names = chain.from_iterable(group["params"] for group in groups)
    pairs = zip(optimizer.parameters(), map(saved["state"].get, names), strict=True)
    states = {parameter: state for parameter, state in pairs if state and keys}
    for parameter, state in states.items():
        _check(parameter, state, keys)
    return {p: restored_state(p, state, keys, optimizer.state_dtype) for p, state in states.items()}


def _check(parameter: Tensor, saved: Mapping[str, Any], keys: tuple[str, ...]) -> None:
    for key in keys:
        tensor = saved.get(key)
        if not isinstance(tensor, Tensor) or tensor.shape != parameter.shape:
            found = f"has shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else "is missing"
            raise ValueError(
                f"The saved {key} of a parameter of shape {tuple(parameter.shape)} {found}: load the state "
                "into an optimizer over the same parameters, in the same order."
            )


def restored_state(
    parameter: Tensor, saved: Mapping[str, Any], keys: tuple[str, ...], dtype: torch.dtype | None
) -> dict[str, Tensor]:
    """A copy of saved state, in its own type unless one was asked for. torch would use the parameter's."""
    state = new_state(parameter, keys, dtype or saved[keys[0]].dtype)
    for key, tensor in state.items():
        tensor.copy_(saved[key])
    return state
