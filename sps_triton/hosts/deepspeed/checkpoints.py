"""Makes the optimizer's state fit DeepSpeed's universal checkpoints, which know only Adam's."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...engine.loading import restored_state
from .host import HOST, nothing
from .layouts import Flat

MOMENTS = ("exp_avg", "exp_avg_sq")


def _converter_takes_empty_state() -> bool:
    from deepspeed.checkpoint import universal_checkpoint

    return hasattr(universal_checkpoint, "universal_groups_without_moments")


class Checkpoints:
    """The converter runs in a process of its own, and its output is loaded without `load_state_dict`."""

    def __init__(self, layout: Flat) -> None:
        self._layout = layout
        self._optimizer = layout.optimizer
        self._universal_groups: list[dict[str, Any]] = []
        wrapper = layout.wrapper
        first_look = "_load_global_state_stage3" if hasattr(wrapper, "fp16_groups") else "_load_global_state"
        HOST.require(wrapper, first_look, "load_state_dict")
        HOST.patch(wrapper, first_look, self._check)
        HOST.patch(wrapper, "load_state_dict", self._load)
        self._optimizer.register_state_dict_post_hook(self._with_both_moments)

    def _with_both_moments(self, _: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
        """The converter wants Adam's two tensors. An alias takes no room in the file."""
        for i, master in enumerate(self._optimizer.parameters()):
            state = saved["state"].get(i, {})
            if state or not (self._optimizer.STATE_KEYS or _converter_takes_empty_state()):
                alias = state.get(MOMENTS[0], master.detach())
                saved["state"][i] = {**dict.fromkeys(MOMENTS, alias), **state}
                saved["state"][i]["step"] = saved["param_groups"][0]["step"]

    def _check(self, load: Callable[..., None], saved: Mapping[str, Any]) -> None:
        """Refuse what this optimizer did not write, before the wrapper takes anything from it."""
        inner = saved.get("base_optimizer_state")
        groups = saved.get("param_groups") or (inner["param_groups"] if isinstance(inner, Mapping) else [{}])
        for group in groups:
            self._optimizer.tracker.check(group)
        self._universal_groups = saved.get("param_groups") or []
        load(saved)

    def _load(self, load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        optimizer, wrapper = self._optimizer, self._layout.wrapper
        self._universal_groups = []
        try:
            load(*args, **kwargs)
        finally:
            # Stage 3 fills the groups for a load, and leaves them so if it is refused.
            getattr(wrapper, "_clear_fp32_optimizer_param_groups", nothing)()
        if self._universal_groups:
            self._adopt_universal_state()
        if hasattr(wrapper, "_lazy_init_hp_params_optimizer_state"):
            # Each parameter keeps views of its state, which would hold on to the old tensors.
            optimizer.state_of(self._layout.masters)
            wrapper._link_all_hp_params()
            wrapper._hp_optimizer_states_linked = False
            wrapper._lazy_init_hp_params_optimizer_state()
        optimizer.window.clear()

    @torch.no_grad()
    def _adopt_universal_state(self) -> None:
        """It comes in fp32, with the aliases as tensors of their own."""
        optimizer, wrapper, keys = self._optimizer, self._layout.wrapper, self._optimizer.STATE_KEYS
        for master in self._layout.masters:
            loaded = optimizer.state.pop(master, {})
            if keys and keys[0] in loaded:
                optimizer.state[master] = restored_state(master, loaded, keys, optimizer.state_dtype)
        if not hasattr(wrapper, "universal_param_group_order"):
            # Without that matching by name, stage 3 gives every group the first one's options.
            for group, saved in zip(optimizer.param_groups, self._universal_groups, strict=False):
                group.update({**saved, "params": group["params"]})
        optimizer.tracker.follow(optimizer.param_groups)
