"""Where each of DeepSpeed's optimizer wrappers keeps weights and gradients, and what its step must still do.

The Polyak step needs the whole gradient, and ZeRO offers it one group at a time. So the step is taken before
the wrapper's, on the gradients as the backward left them. The wrapper then only publishes the new weights.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from ...backends.interface import Shards
from ...optim import PolyakOptimizer
from ..patching import shadowed
from .host import HOST, nothing
from .partition import Partition
from .topology import Piece, Topology, held_by_stage_3


class Layout:
    NEEDS: ClassVar[tuple[str, ...]] = ()
    """The private names of the wrapper that this class uses."""
    ZERO_GRAD_DROPS: ClassVar[bool] = False
    """Whether the gradient accumulates in buffers that the wrapper's `zero_grad`, and only that, empties."""

    def __init__(self, wrapper: Any, optimizer: PolyakOptimizer, topology: Topology) -> None:
        HOST.require(wrapper, *self.NEEDS)
        self.wrapper = wrapper
        self.optimizer = optimizer
        self.topology = topology

    def gather(self) -> tuple[list[Piece], Shards]:
        """What this rank updates, and the tensors of it: x, g, d and v."""
        raise NotImplementedError

    def finish(self, step: Callable[[], Any], overflow: bool) -> Any:
        """Do the rest of the wrapper's `step`."""
        raise NotImplementedError

    def starts_again(self) -> bool:
        """Whether the next backward will replace a gradient that was reduced and never used."""
        return False


class Plain(Layout):
    """Stage 0 in fp32, which has no wrapper."""

    def __init__(self, wrapper: Any, optimizer: PolyakOptimizer, topology: Topology) -> None:
        super().__init__(wrapper, optimizer, topology)
        self._pieces: dict[Tensor, Piece] = {}

    def pairs(self) -> Iterable[tuple[Sequence[Tensor], Sequence[Tensor]]]:
        """For each group, the model's parameters and the tensors that the optimizer updates for them."""
        return [(group["params"], group["params"]) for group in self.optimizer.param_groups]

    def gather(self) -> tuple[list[Piece], Shards]:
        pieces, shards = [], Shards()
        for group, (parameters, masters) in enumerate(self.pairs()):
            for parameter, master in zip(parameters, masters, strict=True):
                if parameter.grad is None:
                    continue
                if parameter not in self._pieces:
                    self._pieces[parameter] = self.topology.piece(parameter, parameter.numel(), group)
                pieces.append(self._pieces[parameter])
                shards.x.append(master)
                shards.g.append(parameter.grad)
        shards.d, shards.v = self.optimizer.state_of(shards.x)
        return pieces, shards

    def finish(self, step: Callable[[], Any], overflow: bool) -> None:
        pass


class Unfused(Plain):
    """Stage 0 in fp16 or bf16: an fp32 master copy of each parameter."""

    NEEDS = ("fp16_groups", "fp32_groups", "_update_scale", "loss_scale")

    def pairs(self) -> Iterable[tuple[Sequence[Tensor], Sequence[Tensor]]]:
        return zip(self.wrapper.fp16_groups, self.wrapper.fp32_groups, strict=True)

    def finish(self, step: Callable[[], Any], overflow: bool) -> Any:
        self.wrapper.overflow = overflow
        self.wrapper._update_scale(overflow)
        self.wrapper.zero_grad()
        if not overflow:
            self.optimizer.step()  # does nothing, but hooks and schedulers watch for it
            for parameters, masters in self.pairs():
                if parameters:
                    torch._foreach_copy_(list(parameters), list(masters))
        return overflow


class Flat(Layout):
    """A wrapper that keeps this rank's part of the weights in a few flat master tensors."""

    MASTERS: ClassVar[str]

    def __init__(self, wrapper: Any, optimizer: PolyakOptimizer, topology: Topology) -> None:
        super().__init__(wrapper, optimizer, topology)
        self.partitions = [Partition(self.place(i), master.numel()) for i, master in enumerate(self.masters)]
        self._pieces = [piece for partition in self.partitions for piece in partition.pieces]

    @property
    def masters(self) -> list[Any]:
        return getattr(self.wrapper, self.MASTERS)

    def place(self, i: int) -> Iterable[tuple[int, Piece]]:
        """Each piece of the i-th master tensor, with its first element's index there."""
        raise NotImplementedError

    def fragments(self) -> Sequence[Sequence[Tensor]]:
        """The gradient of each master tensor."""
        raise NotImplementedError

    def gather(self) -> tuple[list[Piece], Shards]:
        shards = Shards()
        for partition, master, fragments in zip(self.partitions, self.masters, self.fragments(), strict=True):
            weights = partition.cut(master.detach())
            shards.x += weights
            shards.g += partition.gradients(fragments, weights)
        for column, flats in zip((shards.d, shards.v), self.optimizer.state_of(self.masters), strict=True):
            for partition, flat in zip(self.partitions, flats, strict=False):
                column += partition.cut(flat)
        return self._pieces, shards

    def _place_views(self, i: int, parameters: Iterable[Any], whole: Tensor) -> Iterable[tuple[int, Piece]]:
        """`place` where a group's parameters are views of one tensor, of which each rank has a stretch."""
        ranks, length = self.wrapper.real_dp_process_group[i], self.masters[i].numel()
        first = whole.storage_offset() + dist.get_rank(ranks) * length
        for parameter in parameters:
            offset = parameter.storage_offset() - first
            start, end = max(offset, 0), min(offset + parameter.numel(), length)
            yield start, self.topology.piece(parameter, end - start, i, ranks)

    def _zero_fragments(self, offloaded: bool) -> list[Any]:
        if not offloaded:
            fragments = [self.wrapper.averaged_gradients.get(i) for i in range(len(self.masters))]
            if any(gradient is None for gradient in fragments):
                raise RuntimeError(
                    "ZeRO has not reduced this step's gradients: the last engine.backward() before a step "
                    "must be at an accumulation boundary, and outside no_sync()."
                )
            return fragments
        from deepspeed.accelerator import get_accelerator

        # DeepSpeed may rely on reading the gradient's norm to await its copies to the host.
        get_accelerator().synchronize()
        return [[master.grad] for master in self.masters]


class BF16(Flat):
    """`BF16_Optimizer`: stage 1 with fp32 accumulation, or a pipeline."""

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


_LAYOUTS: dict[str, type[Layout]] = {
    "FP16_UnfusedOptimizer": Unfused,
    "BF16_Optimizer": BF16,
    "DeepSpeedZeroOptimizer": Stage1And2,
    "DeepSpeedZeroOptimizer_Stage3": Stage3,
}


def layout_of(wrapper: Any, optimizer: PolyakOptimizer, topology: Topology) -> Layout:
    """By the exact class: a subclass, such as ZenFlow's or SuperOffload's, steps in another way."""
    kind = Plain if wrapper is optimizer else _LAYOUTS.get(type(wrapper).__name__)
    if kind is None:
        raise ValueError(
            f"This config makes DeepSpeed wrap the optimizer in {type(wrapper).__name__}, which sps-triton "
            "does not know: remove the setting that selects it. ZeRO 0 to 3 and CPU offload are supported."
        )
    return kind(wrapper, optimizer, topology)
