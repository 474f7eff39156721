"""ZeRO 1 and 2, where each rank has one stretch of each group."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ....optim import PolyakOptimizer
from ...patching import shadowed
from ..host import HOST, nothing
from ..topology import Piece, Topology
from .flat import Flat


class Stage1And2(Flat):
    MASTERS = "single_partition_of_fp32_groups"
    NEEDS = (
        MASTERS,
        "bit16_groups",
        "bit16_groups_flat",
        "real_dp_process_group",
        "averaged_gradients",
        "all_grad_tensors",
        "cpu_offload",
        "check_grad_overflow",
        "check_overflow",
        "scaled_global_norm",
        "unscale_and_clip_grads",
        "flatten",
        "flatten_dense_tensors_aligned",
        "loss_scale",
    )

    def __init__(self, wrapper: Any, optimizer: PolyakOptimizer, topology: Topology) -> None:
        super().__init__(wrapper, optimizer, topology)
        if wrapper.cpu_offload and not self._tracks_offloads:
            HOST.require(wrapper, "async_accumulate_grad_in_cpu_via_gpu", "accumulated_grads_in_cpu")
            HOST.patch(wrapper, "async_accumulate_grad_in_cpu_via_gpu", self._store_each_sum)

    def _store_each_sum(self, accumulate: Callable[[Tensor], None], parameter: Tensor) -> None:
        """These versions store only the first micro-batch's gradient, so they lose those in the middle."""
        accumulate(parameter)
        if self.wrapper.micro_step_id > 0:
            with shadowed(self.wrapper, micro_step_id=0):
                accumulate(parameter)

    def place(self, i: int) -> Iterable[tuple[int, Piece]]:
        return self._place_views(i, self.wrapper.bit16_groups[i], self.wrapper.bit16_groups_flat[i])

    def fragments(self) -> Sequence[Sequence[Tensor]]:
        return self._zero_fragments(self.wrapper.cpu_offload)

    @property
    def _tracks_offloads(self) -> bool:
        """Whether this version knows which of the gradients on the host belong to the present step."""
        return hasattr(self.wrapper, "_offload_accumulated_param_ids")

    def starts_again(self) -> bool:
        wrapper = self.wrapper
        if wrapper.cpu_offload:
            return wrapper.gradient_accumulation_steps == 1 and not self._tracks_offloads
        # A buffer that goes on accumulating is a subclass of list, or is kept in `all_grad_tensors`.
        return type(wrapper.averaged_gradients.get(0)) is list and wrapper.all_grad_tensors.get(0, ()) is None

    def finish(self, step: Callable[[], Any], overflow: bool) -> None:
        wrapper = self.wrapper
        if not wrapper.cpu_offload:
            # The wrapper would copy the gradient into a flat fp32 tensor, so it gets one that has no memory.
            for i, master in enumerate(self.masters):
                wrapper.averaged_gradients[i] = [master.new_empty(()).expand_as(master)]
        elif not self._tracks_offloads:
            # Or a parameter that the next step does not use would keep this step's gradient.
            sums = wrapper.accumulated_grads_in_cpu
            torch._foreach_zero_([*(master.grad for master in self.masters), *sums.values()])
        with shadowed(
            wrapper,
            check_grad_overflow=True,
            check_overflow=lambda *_, **__: setattr(wrapper, "overflow", overflow),
            scaled_global_norm=lambda: 1.0,
            flatten=lambda fragments: fragments[0],
            flatten_dense_tensors_aligned=lambda fragments, _: fragments[0],
            unscale_and_clip_grads=nothing,
        ):
            step()
