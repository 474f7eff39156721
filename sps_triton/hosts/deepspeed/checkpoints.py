"""Makes the optimizer's state fit DeepSpeed's checkpoints, whose converter knows only Adam's."""

import inspect
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...engine.packed import SCALES
from ..registry import Original
from .host import HOST
from .layouts import Flat

ADAMS_KEYS = ("exp_avg", "exp_avg_sq", "step")
_WHY = "A universal checkpoint is loaded past the optimizer, and could be another's."
LOAD = HOST.replaces("ZeRO's wrappers", "load_state_dict", why=_WHY)


def adapt(layout: Flat[Any]) -> None:
    LOAD.wrap(layout.wrapper, partial(_load, layout))
    layout.optimizer.register_state_dict_post_hook(_as_adams)


def _as_adams(_: object, saved: dict[str, Any]) -> None:
    """The converter wants both moments and a count. An alias takes no room in the file."""
    step = saved["param_groups"][0]["step"]
    for i, state in saved["state"].items():
        if "exp_avg" in state:
            saved["state"][i] = {"exp_avg_sq": state["exp_avg"], **state, "step": step}


def _groups(saved: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Each wrapper, and the converter, has its own place for them. An elastic checkpoint has none."""
    inner = saved.get("base_optimizer_state") or saved.get("optimizer_state_dict")
    return saved.get("param_groups") or (inner["param_groups"] if isinstance(inner, Mapping) else [{}])


def _load(layout: Flat[Any], load: Original[None], *args: object, **kwargs: object) -> None:
    optimizer = layout.optimizer
    given = inspect.signature(load).bind(*args, **kwargs).arguments
    folder, with_state = given.get("checkpoint_folder"), given.get("load_optimizer_states", True)
    if with_state:  # refuse what this optimizer did not write, before the wrapper takes anything from it
        if folder:
            saved = torch.load(Path(folder, "zero/optimizer_state.pt"), "cpu", weights_only=False, mmap=True)
        else:
            saved = next(filter(None, given["state_dict_list"]))
        for group in _groups(saved):
            optimizer.tracker.check(group)
    load(*args, **kwargs)
    if folder and with_state:
        # It comes in the master's type, with each alias as a tensor of its own.
        for master, state in optimizer.state.items():
            for key in state.keys() & {*ADAMS_KEYS, SCALES} - {*optimizer.keys_of(master)}:
                del state[key]
            if optimizer.STATE_KEYS:
                state.update(optimizer._own_state(master, state))
        layout.relink()
        optimizer.tracker.follow(optimizer.param_groups)
    optimizer.window.clear()
