"""ZeRO 3, where each rank has a part of each parameter."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ...registry import Original, shadowed
from ..host import HOST, ZeroParameter, declare, nothing
from ..topology import Piece, held_by_stage_3
from .base import NEEDLESS, WHY, Flat, wait_for_device
from .partition import VECTOR, phase

_PASSES = ("_get_norm_groups", "check_overflow", "_prepare_fp32_grad_for_sub_group", "unscale_and_clip_grads")
PASSES = HOST.replaces("DeepSpeedZeroOptimizer_Stage3", *_PASSES, why=NEEDLESS)


class Stage3Wrapper(Protocol):
    fp32_partitioned_groups_flat: list[Tensor]
    fp16_groups: list[list[ZeroParameter]]
    aliased_fp32_sub_groups: set[int]
    averaged_gradients: dict[int, list[Tensor]]
    offload_optimizer: bool
    swap_optimizer: bool
    loss_scale: float
    torch_autocast_gradscaler: object
    _fill_missing_grad_partitions: Callable[[], None]


class Stage3(Flat[Stage3Wrapper]):
    SEAM = declare("DeepSpeedZeroOptimizer_Stage3", Stage3Wrapper, WHY)
    ZERO_GRAD_DROPS = True

    def __post_init__(self) -> None:
        PASSES.require(self.wrapper)
        groups = self.wrapper.fp16_groups
        lengths = (sum(parameter.partition_numel() for parameter in group) for group in groups)
        self.divide(self.wrapper.fp32_partitioned_groups_flat, map(self._place, groups), lengths)

    def _place(self, parameters: list[ZeroParameter]) -> Iterator[tuple[int, Piece]]:
        start = 0
        for parameter in parameters:
            size, group = held_by_stage_3(parameter), self.topology.groups[parameter]
            yield start, self.topology.piece(parameter, size, group, parameter.ds_process_group)
            start += parameter.partition_numel()

    def fragments(self) -> Sequence[Sequence[Tensor]]:
        wrapper = self.wrapper
        wrapper._fill_missing_grad_partitions()  # zeroes those of parameters that no micro-batch used
        fragments = self.reduced(wrapper.averaged_gradients, wrapper.offload_optimizer)
        if not wrapper.offload_optimizer:
            # All sub-groups' gradients lie end to end, so one of odd size shifts those after it. So do the
            # model's weights, which are the masters in fp32. The other tensors move to match, once.
            state = filter(None, self.optimizer.state_of(self.masters)[:2])
            for i, tensors in enumerate(zip(self.masters, *state, strict=True)):
                wanted = phase(tensors[0] if i in wrapper.aliased_fp32_sub_groups else fragments[i][0])
                for tensor in tensors:
                    if phase(tensor) != wanted:
                        room = tensor.new_zeros(tensor.numel() + VECTOR)
                        tensor.data = room[(wanted - phase(room)) % VECTOR :][: tensor.numel()].copy_(tensor)
        return fragments

    def finish(self, step: Original[object], overflow: bool) -> None:
        norms = [torch.tensor(torch.inf if overflow else 1.0, device="cpu")]
        passes = {**dict.fromkeys(PASSES.names, nothing), "_get_norm_groups": lambda *_, **__: norms}
        with shadowed(self.wrapper, **passes):
            step()
        self.wrapper.averaged_gradients.clear()
        # The next forward gathers the weights on a stream that does not wait for the update. DeepSpeed has
        # just waited too, unless the model has no parameter small enough to stay gathered.
        wait_for_device()
