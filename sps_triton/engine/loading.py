"""Checks a saved state as a whole, and only then gives it to the parameters."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain

from torch import Tensor
from torch.optim.optimizer import Optimizer, StateDict

from .tracker import Tracker

# Adam's keys. DeepSpeed's checkpoints have all three, whichever the direction keeps.
_RESERVED = ("exp_avg", "exp_avg_sq", "step")


@contextmanager
def own_restore(
    optimizer: Optimizer,
    tracker: Tracker,
    keys_of: Callable[[Tensor], tuple[str, ...]],
    restore: Callable[[Tensor, Mapping[str, Tensor]], dict[str, Tensor]],
) -> Iterator[None]:
    """Inside this, torch's `load_state_dict` leaves the direction's tensors to us, and loads the rest."""
    restored: dict[Tensor, dict[str, Tensor]] = {}

    def take_ours(_: Optimizer, saved: StateDict) -> StateDict:
        for group in saved["param_groups"]:
            tracker.check(group)
        rest = dict(saved["state"])
        for name, parameter in names(optimizer, saved).items():
            state = rest.pop(name, None) or {}
            keys = keys_of(parameter) if state else ()
            if any(key in state for key in keys):
                _check(parameter, state, keys)
                restored[parameter] = restore(parameter, state)
            # A wrapper such as Lookahead keeps its own entries beside ours.
            if others := {key: value for key, value in state.items() if key not in (*keys, *_RESERVED)}:
                rest[name] = others
        return {**saved, "state": rest}

    def put_ours(_: Optimizer) -> None:
        for parameter, state in restored.items():
            optimizer.state[parameter].update(state)

    # As hooks, these run after a user's that adapt the dict, and before a user's that read the result.
    with (
        optimizer.register_load_state_dict_pre_hook(take_ours),
        optimizer.register_load_state_dict_post_hook(put_ours, prepend=True),
    ):
        yield


def names(optimizer: Optimizer, saved: StateDict) -> dict[object, Tensor]:
    """Each parameter, by its key in the saved state."""
    sides = [
        [group["params"] for group in groups] for groups in (saved["param_groups"], optimizer.param_groups)
    ]
    sizes = [list(map(len, side)) for side in sides]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"The saved groups have {sizes[0]} parameters and this optimizer's have {sizes[1]}: build it "
            "with the same groups as the one that was saved."
        )
    return dict(zip(chain(*sides[0]), chain(*sides[1]), strict=True))


def _check(parameter: Tensor, saved: Mapping[str, object], keys: tuple[str, ...]) -> None:
    for key in keys:
        tensor = saved.get(key)
        if not isinstance(tensor, Tensor) or tensor.shape != parameter.shape:
            found = f"has shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else "is missing"
            raise ValueError(
                f"The saved {key} of a parameter of shape {tuple(parameter.shape)} {found}: load the state "
                "into an optimizer over the same parameters, in the same order."
            )
        if not tensor.is_floating_point():
            raise ValueError(
                f"The saved {key} is {tensor.dtype}: save optimizer.state_dict(), not its `state`."
            )
