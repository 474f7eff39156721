"""Puts a teacher where its student is: on its device, and sharded if ZeRO-3 or FSDP shards it."""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from ..sharding import is_dtensor
from ..targets.loading import loads_on_first_rank_alone
from ..targets.teacher import Placement, to_device


def placement_like(student: Any, dtype: torch.dtype | None) -> Placement:
    """It holds no reference to the student."""
    weight = next((p for p in student.parameters() if p.is_floating_point()), torch.empty(0))
    dtype = dtype or weight.dtype
    place: Callable[[Module], Module]
    if hasattr(type(student), "zero_optimization_stage"):
        place = partial(to_device, device=student.device)
        if student.zero_optimization_stage() == 3:
            place = partial(_zero3, dtype=dtype)
    elif (sharded := _fsdp_sharding(student)) is not None:
        return Placement(dtype, partial(_fully_shard, device=sharded[0], group=sharded[1]), broadcasts=True)
    else:
        place = partial(to_device, device=weight.device)
    return Placement(dtype, place)


def _zero3(model: Module, dtype: torch.dtype) -> Module:
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {"enabled": dtype == torch.float16},
        "zero_optimization": {"stage": 3},
    }
    return deepspeed.initialize(model=model, config=config)[0]


def _fsdp_sharding(student: Module) -> tuple[torch.device, Any] | None:
    """The device that FSDP computes on, and the group over which one copy of the student is split."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for module in student.modules() if fsdp else ():
        if fsdp and isinstance(module, fsdp.FullyShardedDataParallel):
            whole = module.sharding_strategy == fsdp.ShardingStrategy.NO_SHARD
            return module.compute_device, None if whole else module.process_group
        if fsdp and isinstance(module, fsdp.FSDPModule):
            for weight in filter(is_dtensor, module.parameters()):
                split = next(
                    i for i, placement in enumerate(weight.placements) if not placement.is_replicate()
                )
                return torch.device(weight.device_mesh.device_type), weight.device_mesh.get_group(split)
    return None


def _fully_shard(model: Module, device: torch.device, group: Any) -> Module:
    """FSDP2 serves a student of either FSDP, and goes block by block so the whole never has to fit."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    if any(map(is_dtensor, model.parameters())) or hasattr(model, "hf_device_map"):
        return model
    lacking = loads_on_first_rank_alone() or any(p.is_meta for p in model.parameters())
    empty = torch.tensor([lacking], device=device, dtype=torch.int32)
    dist.all_reduce(empty)
    mesh = None if group is None else DeviceMesh.from_group(group, device.type)
    done: set[Tensor] = set()
    for block in chain(_blocks(model), [model]):
        if empty:
            tensors = [t for t in chain(block.parameters(), block.buffers()) if not is_dtensor(t)]
            _copy_from_first_rank([tensor for tensor in tensors if tensor not in done], device)
            done.update(tensors)
        if mesh is not None:
            fully_shard(block, mesh=mesh, reshard_after_forward=True)
    return model if mesh is not None else model.to(device)


def _blocks(module: Module) -> Iterator[Module]:
    """The layers of a model's outermost stacks."""
    for child in module.children():
        if isinstance(module, torch.nn.ModuleList) and type(child).forward is not Module.forward:
            yield child
        else:
            yield from _blocks(child)


def _copy_from_first_rank(tensors: Iterable[Tensor], device: torch.device) -> None:
    """In place, so that tied weights stay tied."""
    for tensor in tensors:
        if tensor.is_meta:
            # This must come before the broadcast, which may hold on to its tensor for a while after.
            empty = torch.empty_like(tensor, device=device)
            is_weight = isinstance(tensor, torch.nn.Parameter)
            torch.utils.swap_tensors(tensor, torch.nn.Parameter(empty, False) if is_weight else empty)
        else:
            tensor.data = tensor.data.to(device)
        dist.broadcast(tensor.data, src=0)
