"""ZeRO 3, where each rank has a part of each parameter."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...patching import shadowed
from ..host import nothing
from ..topology import Piece, held_by_stage_3
from .flat import Flat


class Stage3(Flat):
    MASTERS = "fp32_partitioned_groups_flat"
    NEEDS = (
        MASTERS,
        "fp16_groups",
        "averaged_gradients",
        "offload_optimizer",
        "grad_partitions_flat_buffer",
        "check_overflow",
        "_get_norm_groups",
        "_prepare_fp32_grad_for_sub_group",
        "unscale_and_clip_grads",
        "loss_scale",
    )
    ZERO_GRAD_DROPS = True

    def place(self, i: int) -> Iterable[tuple[int, Piece]]:
        start = 0
        for parameter in self.wrapper.fp16_groups[i]:
            size, group = held_by_stage_3(parameter), self.topology.groups[parameter]
            yield start, self.topology.piece(parameter, size, group, parameter.ds_process_group)
            start += parameter.partition_numel()

    def fragments(self) -> Sequence[Sequence[Tensor]]:
        # This zeroes the gradient of a parameter that no micro-batch used.
        getattr(self.wrapper, "_fill_missing_grad_partitions", nothing)()
        return self._zero_fragments(self.wrapper.offload_optimizer)

    def finish(self, step: Callable[[], Any], overflow: bool) -> None:
        wrapper = self.wrapper
        if not hasattr(wrapper, "_fill_missing_grad_partitions"):
            # Or a parameter that the next step does not use would keep this step's gradient.
            wrapper.grad_partitions_flat_buffer.zero_()
            for master in self.masters if wrapper.offload_optimizer else ():
                master.grad.zero_()
        with shadowed(
            wrapper,
            check_overflow=lambda *_, **__: setattr(wrapper, "overflow", overflow),
            _get_norm_groups=lambda: [torch.tensor(torch.inf if overflow else 1.0, device="cpu")],
            _prepare_fp32_grad_for_sub_group=lambda i: wrapper.averaged_gradients.update({i: None}),
            unscale_and_clip_grads=nothing,
        ):
            step()
