"""ZeRO 1 and 2, where each rank has one stretch of each group."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import torch.distributed as dist
from torch import Tensor

from ...registry import Original, shadowed
from ..host import HOST, declare, nothing
from ..topology import Piece
from .base import NEEDLESS, WHY, Flat

PASSES = HOST.replaces("DeepSpeedZeroOptimizer", "check_overflow", "unscale_and_clip_grads", why=NEEDLESS)


class Linked(Protocol):
    real_dp_process_group: list[dist.ProcessGroup]
    _link_all_hp_params: Callable[[], None]
    _relink_hp_params_optimizer_state: Callable[[], None]


class ZeroWrapper(Linked, Protocol):
    single_partition_of_fp32_groups: list[Tensor]
    bit16_groups: list[list[Tensor]]
    bit16_groups_flat: list[Tensor]
    averaged_gradients: dict[int, list[Tensor]]
    cpu_offload: bool
    compute_grad_norm: bool
    check_grad_overflow: bool
    loss_scale: float
    torch_autocast_gradscaler: object
    _get_preflattened_grad_partition: object


class BF16Wrapper(Linked, Protocol):
    fp32_groups_flat_partition: list[Tensor]
    fp32_groups_gradient_flat_partition: list[Tensor]
    bf16_groups: list[list[Tensor]]
    bf16_groups_flat: list[Tensor]
    overflow: bool
    update_lp_params: Callable[[], None]
    clear_lp_grads: Callable[[bool], None]
    clear_hp_grads: Callable[[], None]
    _lazy_init_hp_params_optimizer_state: Callable[[], None]


class Stretches[Wrapper: Linked](Flat[Wrapper]):
    def place(self, groups: list[list[Tensor]], flats: list[Tensor], masters: list[Tensor]) -> None:
        """The parameters of each of `groups` are views of one of `flats`."""

        def pieces(i: int) -> Iterator[tuple[int, Piece]]:
            ranks, length = self.wrapper.real_dp_process_group[i], masters[i].numel()
            first = int(flats[i].storage_offset()) + dist.get_rank(ranks) * length
            for parameter in groups[i]:
                offset = int(parameter.storage_offset()) - first
                start, end = max(offset, 0), min(offset + parameter.numel(), length)
                yield start, self.topology.piece(parameter, end - start, i, ranks)

        self.divide(masters, map(pieces, range(len(masters))), map(Tensor.numel, masters))

    def relink(self) -> None:
        self.wrapper._link_all_hp_params()
        self.wrapper._relink_hp_params_optimizer_state()


class Stage1And2(Stretches[ZeroWrapper]):
    SEAM = declare("DeepSpeedZeroOptimizer", ZeroWrapper, WHY)

    def __post_init__(self) -> None:
        PASSES.require(wrapper := self.wrapper)
        wrapper.compute_grad_norm, wrapper.check_grad_overflow = False, True
        self.place(wrapper.bit16_groups, wrapper.bit16_groups_flat, wrapper.single_partition_of_fp32_groups)

    def fragments(self) -> Sequence[Sequence[Tensor]]:
        return self.reduced(self.wrapper.averaged_gradients, self.wrapper.cpu_offload)

    def finish(self, step: Original[object], overflow: bool) -> None:
        from deepspeed.runtime.zero.stage_1_and_2 import GradPartitionBufferGroup

        wrapper = self.wrapper
        # The wrapper would copy the gradient into a flat fp32 tensor, so it gets one that has no memory.
        for i, master in enumerate(self.masters):
            hollow = master.new_empty(()).expand_as(master)
            wrapper.averaged_gradients[i] = GradPartitionBufferGroup([], hollow)

        def check_overflow(*_: object, **__: object) -> None:
            vars(wrapper)["overflow"] = overflow

        with shadowed(wrapper, check_overflow=check_overflow, unscale_and_clip_grads=nothing):
            step()


class BF16(Stretches[BF16Wrapper]):
    """`BF16_Optimizer`: stage 1 with fp32 accumulation, or a pipeline."""

    SEAM = declare("BF16_Optimizer", BF16Wrapper, WHY)
    ZERO_GRAD_DROPS = True

    def __post_init__(self) -> None:
        wrapper = self.wrapper
        self.place(wrapper.bf16_groups, wrapper.bf16_groups_flat, wrapper.fp32_groups_flat_partition)

    def after_backward(self) -> None:
        # Unless the next forward goes through the engine, the wrapper would add these to its sums again.
        self.wrapper.clear_lp_grads(True)

    def fragments(self) -> Sequence[Sequence[Tensor]]:
        return [[gradient] for gradient in self.wrapper.fp32_groups_gradient_flat_partition]

    def finish(self, step: Original[object], overflow: bool) -> None:
        self.wrapper.overflow = overflow
        if not overflow:
            self.optimizer.step()  # does nothing, but hooks and schedulers watch for it
            self.wrapper._lazy_init_hp_params_optimizer_state()
            self.wrapper.update_lp_params()
        self.wrapper.clear_hp_grads()
