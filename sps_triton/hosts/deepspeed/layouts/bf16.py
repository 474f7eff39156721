"""`BF16_Optimizer`: stage 1 with fp32 accumulation, or a pipeline."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

from torch import Tensor

from ....optim import PolyakOptimizer
from ..host import HOST
from ..topology import Piece, Topology
from .flat import Flat


class BF16(Flat):
    MASTERS = "fp32_groups_flat_partition"
    NEEDS = (
        MASTERS,
        "bf16_groups",
        "bf16_groups_flat",
        "fp32_groups_gradient_flat_partition",
        "real_dp_process_group",
        "update_lp_params",
        "update_hp_grads",
        "get_grads_for_reduction",
        "clear_hp_grads",
        "_lazy_init_hp_params_optimizer_state",
    )
    ZERO_GRAD_DROPS = True

    def __init__(self, wrapper: Any, optimizer: PolyakOptimizer, topology: Topology) -> None:
        super().__init__(wrapper, optimizer, topology)
        HOST.patch(wrapper, "update_hp_grads", self._accumulate_once)
        HOST.patch(wrapper, "get_grads_for_reduction", self._accumulate_first)

    def _accumulate_once(self, add: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        add(*args, **kwargs)
        for parameter in chain.from_iterable(self.wrapper.bf16_groups):
            parameter.grad = None

    def _accumulate_first(self, gradients: Callable[[], Any]) -> Any:
        # Some versions reduce the fp32 sums before they add the last micro-batch to them.
        self.wrapper.update_hp_grads()
        return gradients()

    def place(self, i: int) -> Iterable[tuple[int, Piece]]:
        return self._place_views(i, self.wrapper.bf16_groups[i], self.wrapper.bf16_groups_flat[i])

    def fragments(self) -> Sequence[Sequence[Tensor]]:
        return [[gradient] for gradient in self.wrapper.fp32_groups_gradient_flat_partition]

    def finish(self, step: Callable[[], Any], overflow: bool) -> None:
        self.wrapper.overflow = overflow
        if not overflow:
            self.optimizer.step()  # does nothing, but hooks and schedulers watch for it
            self.wrapper._lazy_init_hp_params_optimizer_state()
            self.wrapper.update_lp_params()
        self.wrapper.clear_hp_grads()
