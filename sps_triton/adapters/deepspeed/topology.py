"""How an engine spreads its model over the ranks: who holds copies of a parameter, and who sees the loss."""

import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...optim import PolyakOptimizer
from ...sharding import Ranks
from .config import SEQUENCE_PARALLEL, explain
from .host import HOST

# Relative to a tensor's norm. The sums of two different shards differ by about that norm.
TOLERANCE = 1e-3


class Piece(NamedTuple):
    """The elements of one parameter that this rank updates."""

    parameter: Tensor
    size: int
    group: int
    copies: int
    seed: int


class Topology:
    """Made before DeepSpeed's wrapper replaces the parameters in the optimizer's groups."""

    def __init__(self, engine: Any, optimizer: PolyakOptimizer) -> None:
        from deepspeed.moe.utils import is_moe_param
        from deepspeed.runtime.utils import is_model_parallel_parameter
        from deepspeed.utils import bwc

        HOST.require(engine, "sequence_parallel_size", "dp_world_size", "param_names", "gradient_average")
        if engine.sequence_parallel_size > 1:
            raise ValueError(explain("sequence parallelism (Ulysses)", *SEQUENCE_PARALLEL[2:]))
        self._is_split = is_model_parallel_parameter
        self._is_expert = is_moe_param
        self._names = engine.param_names
        self._data = engine.dp_world_size
        self._experts = engine.expert_data_parallel_group
        self._tensor = bwc.bwc_tensor_model_parallel_world_size(engine.mpu)
        self._tensor_group = bwc.bwc_tensor_model_parallel_group(engine.mpu) if self._tensor > 1 else None
        self._tied = engine.module.get_tied_weights_and_groups() if engine.pipeline_parallelism else []
        self.stages = engine.mpu.get_pipe_parallel_world_size() if engine.pipeline_parallelism else 1
        self.groups = {p: i for i, group in enumerate(optimizer.param_groups) for p in group["params"]}
        self._refuse_unknown_copies(engine)

        size = self._data * self._tensor * self.stages
        if optimizer.process_group is None and size == self._data:
            self.ranks = Ranks.of(engine.data_parallel_group)
        else:
            self.ranks = Ranks.of(optimizer.process_group)
        if self.ranks.size != size:
            raise ValueError(
                f"DeepSpeed trains this model on {size} ranks ({self._data} data × {self._tensor} tensor × "
                f"{self.stages} pipeline), but the optimizer's process_group has {self.ranks.size}: leave "
                "process_group out, or pass the group of exactly those ranks. A pipeline must be a "
                "PipelineModule."
            )
        # One stage sees the loss, each of its tensor-parallel ranks the same one.
        self.loss_share = 1 / (self._tensor * (self._data if engine.gradient_average else 1))

    def _refuse_unknown_copies(self, engine: Any) -> None:
        if engine.has_moe_layers and self._tensor * self.stages > 1:
            what = "experts under tensor or pipeline parallelism"
            raise ValueError(explain(what, "have not been checked against one process", "use ZeRO alone"))
        if any(hasattr(parameter, "_ds_replicated_kv_reducer") for parameter in self.groups):
            reason = "keeps sharded and replicated rows in one weight"
            raise ValueError(explain("AutoTP of fused multi-query attention", reason, "use ZeRO alone"))

    def piece(self, parameter: Any, size: int, group: int, cut_over: Any = None) -> Piece:
        """This rank's `size` elements of a parameter that ZeRO cuts over the process group `cut_over`."""
        expert = self._is_expert(parameter) and bool(self._experts)
        holders = dist.get_world_size(self._experts[parameter.group_name]) if expert else self._data
        holders *= 1 if self._is_split(parameter) else self._tensor
        holders *= next((dist.get_world_size(ranks) for p, ranks in self._tied if p is parameter), 1)
        parts, part = (1, 0) if cut_over is None else (dist.get_world_size(cut_over), dist.get_rank(cut_over))
        name = self._names.get(parameter, "")
        if holders % parts:
            raise ValueError(
                f"ZeRO has cut {name} over {parts} ranks, but only {holders} hold the same tensor: give "
                "zero.Init the data-parallel group."
            )
        return Piece(parameter, size, group, holders // parts, zlib.crc32(f"{name} {part}".encode()) >> 1)

    def verify(self, pieces: Iterable[Piece], rounded: bool) -> None:
        """Check that what counts as a copy is one. `rounded` says that the step rounds stochastically."""
        sizes = {piece.parameter: piece.size for piece in pieces} if rounded else {}
        claims = [([weight], group) for weight, group in self._tied if weight in self.groups]
        if self._tensor > 1:
            # ZeRO-3 may cut a parameter over the tensor-parallel ranks too, which leaves no copies.
            whole = [p for p in self.groups if p.requires_grad and not self._is_split(p)]
            cut_over = [dist.get_world_size(p.ds_process_group) if hasattr(p, "ds_id") else 1 for p in whole]
            replicas = [p for p, parts in zip(whole, cut_over, strict=True) if parts <= self._data]
            claims.append((replicas, self._tensor_group))
        spreads = [(p, row) for ps, group in claims for p, row in _spreads(ps, sizes, group)]
        for parameter, (total, norm, size) in spreads:
            name = self._names.get(parameter, "A parameter")
            if total > TOLERANCE * norm:
                raise RuntimeError(
                    f"{name} differs between the ranks that should hold copies of it. If it is a shard, set "
                    "`tensor_model_parallel = True` on it, as Megatron does; if not, give it the same values."
                )
            if size:
                raise RuntimeError(
                    f"ZeRO cuts the copies of {name} at different places, so with 16-bit optimizer state "
                    'they would be rounded differently and drift apart: use state_dtype "float32".'
                )


def _spreads(
    parameters: list[Any], sizes: dict[Tensor, int], group: Any
) -> Iterable[tuple[Any, list[float]]]:
    """For each: the range of its sum over `group`, its largest norm, and the range of its piece's size."""
    from deepspeed.accelerator import get_accelerator

    if not parameters:
        return []
    rows = []
    for parameter in parameters:
        values = parameter.detach()
        if hasattr(parameter, "ds_id"):
            values = parameter.ds_tensor[: held_by_stage_3(parameter)]
        total = float(values.sum(dtype=torch.float32))
        norm = float(torch.linalg.vector_norm(values, dtype=torch.float32))
        size = sizes.get(parameter, 0)
        rows.append([total, -total, norm, size, -size])
    bounds = torch.tensor(rows, dtype=torch.float64, device=get_accelerator().current_device_name())
    dist.all_reduce(bounds, op=dist.ReduceOp.MAX, group=group)
    return zip(parameters, ([r[0] + r[1], r[2], r[3] + r[4]] for r in bounds.tolist()), strict=True)


def held_by_stage_3(parameter: Any) -> int:
    """The elements of this rank's partition that are not padding."""
    size = parameter.partition_numel()
    return max(0, min(size, parameter.ds_numel - size * dist.get_rank(parameter.ds_process_group)))
