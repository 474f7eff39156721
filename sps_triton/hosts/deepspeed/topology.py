"""How an engine spreads its model over the ranks: who holds copies of a parameter, and who sees the loss."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ...optim import PolyakOptimizer
from ...sharding import Groups, Part, Ranks
from .host import Engine, ZeroParameter
from .modes import explain

_ALONE = "use ZeRO alone"


class Piece(NamedTuple):
    """The elements of one parameter that this rank updates."""

    parameter: Tensor
    size: int
    group: int
    copies: int
    seed: int
    cut_over: ProcessGroup | None


class Topology:
    """Made before DeepSpeed's wrapper replaces the parameters in the optimizer's groups."""

    def __init__(self, engine: Engine, optimizer: PolyakOptimizer) -> None:
        from deepspeed.moe.utils import is_moe_param
        from deepspeed.runtime.utils import is_model_parallel_parameter
        from deepspeed.utils import bwc

        # The ranks that share a sequence hold copies of the weights, though Ulysses' `mpu` says otherwise.
        sequences = engine.sequence_parallel_size > 1
        mpu = None if hasattr(engine.mpu, "initialize_sequence_parallel") else engine.mpu
        data_group = engine.seq_data_parallel_group if sequences else engine.data_parallel_group
        self.is_split = is_model_parallel_parameter
        self._is_expert = is_moe_param
        self.names = engine.param_names
        self.data_ranks = dist.get_world_size(data_group) if sequences else engine.dp_world_size
        self._data_group, self._experts = data_group, engine.expert_data_parallel_group
        self.tensor_ranks = bwc.bwc_tensor_model_parallel_world_size(mpu)
        self.tensor_group = bwc.bwc_tensor_model_parallel_group(mpu) if self.tensor_ranks > 1 else None
        pipeline: Any = engine.module if engine.pipeline_parallelism else None
        self.tied = [] if pipeline is None else pipeline.get_tied_weights_and_groups()
        self.stages = 1 if pipeline is None else pipeline.num_pipeline_stages()
        groups = [group["params"] for group in optimizer.param_groups if group["params"]]  # as DeepSpeed will
        self.groups: dict[Tensor, int] = {p: i for i, group in enumerate(groups) for p in group}
        if engine.has_moe_layers and self.tensor_ranks * self.stages > 1:
            raise ValueError(explain("use of experts under tensor or pipeline parallelism", instead=_ALONE))
        if sequences and (
            engine.has_moe_layers or self.tensor_ranks * self.stages > 1 or not engine.gradient_average
        ):
            what = "sequence parallelism beside experts, other model parallelism or summed gradients"
            raise ValueError(explain(what, instead=_ALONE))
        if engine._replicated_kv_reducers:
            reason = "keeps sharded and replicated rows in one weight"
            raise ValueError(explain("AutoTP of fused multi-query attention", reason, _ALONE))

        size = self.data_ranks * self.tensor_ranks * self.stages
        data_alone = optimizer.process_group is None and size == self.data_ranks
        self.ranks = Ranks.of(data_group if data_alone else optimizer.process_group)
        if self.ranks.size != size:
            raise ValueError(
                f"DeepSpeed trains this model on {size} ranks ({self.data_ranks} data × {self.tensor_ranks} "
                f"tensor × {self.stages} pipeline), but the optimizer's process_group has {self.ranks.size}: "
                "leave process_group out, or pass the group of exactly those ranks. A pipeline must be a "
                "PipelineModule."
            )
        # One stage sees the loss, each of its tensor-parallel ranks the same one.
        self.loss_share = 1 / (self.tensor_ranks * (self.data_ranks if engine.gradient_average else 1))

    def data_group(self, parameter: Any) -> ProcessGroup:
        """The ranks over which a parameter's gradient is averaged."""
        expert = self._is_expert(parameter) and bool(self._experts)
        return self._experts[parameter.group_name] if expert else self._data_group

    def _holders(self, parameter: Any) -> int:
        """The ranks that would have this same tensor without ZeRO."""
        holders = dist.get_world_size(self.data_group(parameter))
        holders *= 1 if self.is_split(parameter) else self.tensor_ranks
        return holders * next((dist.get_world_size(ranks) for p, ranks in self.tied if p is parameter), 1)

    def parts(self) -> Iterator[Part]:
        """The trained weights, for their survey."""
        p: Any
        for p in (p for p in self.groups if p.requires_grad):
            split = self.tensor_ranks if self.is_split(p) else 1
            groups: Groups = (self.tensor_group,) if self.tensor_group and split > 1 else ()
            groups += (p.ds_process_group,) if hasattr(p, "ds_id") else ()
            shape = getattr(p, "ds_shape", p.shape)
            with held(p) as values:
                yield Part(values, shape, shape.numel() * split, groups, self._holders(p) * split)

    def piece(self, parameter: Any, size: int, group: int, cut_over: ProcessGroup | None = None) -> Piece:
        """This rank's `size` elements of a parameter that ZeRO cuts over the process group `cut_over`."""
        holders = self._holders(parameter)
        parts, part = (1, 0) if cut_over is None else (dist.get_world_size(cut_over), dist.get_rank(cut_over))
        name = self.names.get(parameter, "")
        if holders % parts:
            raise ValueError(
                f"ZeRO has cut {name} over {parts} ranks, but only {holders} hold the same tensor: give "
                "zero.Init the data-parallel group."
            )
        seed = zlib.crc32(f"{name} {part}".encode()) >> 1
        return Piece(parameter, size, group, holders // parts, seed, cut_over)


def held_by_stage_3(parameter: ZeroParameter) -> int:
    """The elements of this rank's partition that are not padding."""
    size = parameter.partition_numel()
    return max(0, min(size, parameter.ds_numel - size * dist.get_rank(parameter.ds_process_group)))


@contextmanager
def held(parameter: Any) -> Iterator[Tensor]:
    """The values that this rank has of a parameter, which may have to be read from NVMe."""
    swapper: Any = getattr(parameter, "nvme_swapper", None)
    if swapper:
        swapper.synchronize_reads()
    if swapped := swapper and parameter.ds_tensor.status.name == "NOT_AVAILABLE":
        swapper.swap_in([parameter], async_op=False)
    yield parameter.ds_tensor[: held_by_stage_3(parameter)] if hasattr(parameter, "ds_id") else parameter
    if swapped:
        swapper.remove_partition_and_release_buffers([parameter])
