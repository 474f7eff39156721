"""ZeRO 3 with the optimizer on NVMe, where one sub-group is in memory at a time.

So each is read twice in a step: once for the reduce, and once in the wrapper's own loop, for the update.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from ....backends.interface import Shards
from ....backends.plan import Plan
from ...registry import Original, shadowed
from ..host import HOST, declare
from ..modes import explain
from .base import wait_for_device
from .stage3 import Stage3

_OWNER = "DeepSpeedZeroOptimizer_Stage3"
UPDATE = HOST.replaces(_OWNER, "_optimizer_step", why="On NVMe, a sub-group is in memory only then.")
_UNREAD = "On NVMe it reads back the swap files and no other state."
LOAD = HOST.replaces("DeepSpeedEngine", "_load_checkpoint", why=_UNREAD)
FILES = HOST.uses("DeepSpeedEngine", "_get_all_zero_checkpoints", why=_UNREAD)


class Swapping(Protocol):
    dp_process_group: dist.ProcessGroup
    loss_scaler: object
    _swappable_optimizer_subgroup: Callable[[int], bool]
    _optimizer_states_and_gradient_swap_in: Callable[[int], None]
    _writeback_swap_state: Callable[[int, bool, bool], None]


SWAPPING = declare(_OWNER, Swapping, "On NVMe, the reduce has each sub-group read in.")


class Swapped(Stage3):
    """It is also the stepper's plan."""

    wrapper: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        optimizer = self.optimizer
        SWAPPING.require(self.wrapper)
        UPDATE.require(self.wrapper)
        if optimizer.STATE_KEYS and optimizer.state_dtype not in (None, torch.float32):
            raise ValueError(
                explain("NVMe offload of the optimizer", "swaps fp32 alone", "remove state_dtype")
            )
        self._plans = [Plan(optimizer.backend, optimizer.DIRECTION) for _ in self.masters]
        optimizer.stepper.plan = self
        for i, master in enumerate(self.masters):
            with self._in_memory(i, changed=True):  # the swapper takes on the state that it finds
                optimizer.state_of([master])

    @contextmanager
    def _in_memory(self, i: int, changed: bool) -> Iterator[None]:
        if swapped := self.wrapper._swappable_optimizer_subgroup(i):
            self.wrapper._optimizer_states_and_gradient_swap_in(i)
        try:
            yield
        finally:
            if swapped:
                self.wrapper._writeback_swap_state(i, changed, False)

    def gather(self) -> Shards:
        self.wrapper._fill_missing_grad_partitions()
        wait_for_device()
        return Shards()

    def _sub_group(self, i: int) -> Shards:
        gradient: Any = self.masters[i].grad
        if gradient is None:  # this rank's part is all padding
            gradient = torch.zeros_like(self.masters[i])
        return self.shards_of(slice(i, i + 1), [[gradient]])

    def reduce(self, shards: Shards, settings: Tensor, tracker: Tensor, exact: bool) -> Tensor:
        self._scalars, self._exact, partials = (settings, tracker), exact, []
        for i, plan in enumerate(self._plans):
            with self._in_memory(i, changed=False):
                partials.append(plan.reduce(self._sub_group(i), settings, tracker, exact))
        return torch.cat(partials)

    def update(self, shards: Shards, settings: Tensor, tracker: Tensor) -> None:
        """Left to `finish`."""

    def _update_one(self, step: Original[None], i: int) -> None:
        self._plans[i].take(shards := self._sub_group(i), self._exact)  # it may lie in other buffers now
        self._plans[i].update(shards, *self._scalars)
        step(i)  # does nothing, but hooks watch for it

    def finish(self, step: Original[object], overflow: bool) -> None:
        with shadowed(self.wrapper, _optimizer_step=partial(self._update_one, self.wrapper._optimizer_step)):
            super().finish(step, overflow)

    def adapt(self, engine: Any) -> None:
        FILES.require(engine)
        LOAD.wrap(engine, partial(self._load, engine))

    def _load(
        self, engine: Any, load: Original[Sequence[object]], folder: str, tag: str, **how: Any
    ) -> object:
        """Restore the scalars, and the sub-groups that are too small to be swapped."""
        result = load(folder, tag, **how)
        if result[0] is None or not how.get("load_optimizer_states", True) or how.get("load_module_only"):
            return result
        if not (ranks := engine._get_all_zero_checkpoints(folder, tag)):
            raise ValueError(
                f"{folder}/{tag} has no ZeRO checkpoint. On NVMe, a universal one does not load."
            )
        optimizer, saved = self.optimizer, ranks[dist.get_rank(self.wrapper.dp_process_group)]
        own = saved["optimizer_state_dict"]
        for group in own["param_groups"]:
            optimizer.tracker.check(group)
        swapped = list(map(self.wrapper._swappable_optimizer_subgroup, range(len(self.masters))))
        files = {path.name for path in Path(folder, str(tag), "offloaded_tensors").glob("*/*")}
        if any(
            f"{vars(master)['ds_id']}.tensor.swp" not in files for master in compress(self.masters, swapped)
        ):
            raise ValueError(
                f"{folder}/{tag} lacks this engine's swap files. It must be saved with the same offload "
                "to NVMe, and DeepSpeed numbers the files by all the parameters that a process has made."
            )
        for group, loaded in zip(optimizer.param_groups, own["param_groups"], strict=True):
            group.update({key: value for key, value in loaded.items() if key != "params"})
        optimizer.tracker.follow(optimizer.param_groups)
        optimizer.window.clear()
        self.wrapper.loss_scaler = saved["loss_scaler"]
        for i, master in enumerate(self.masters):
            if not swapped[i]:
                master.detach().copy_(saved["fp32_flat_groups"][i].detach())
                for key in optimizer.STATE_KEYS:
                    optimizer.state[master][key].copy_(own["state"][i][key])
        return result
