"""Puts a teacher where its student is: on its device, and sharded if ZeRO-3 or FSDP shards it."""

import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module, Parameter
from torch.utils import swap_tensors

from ...sharding import is_dtensor

# Under FSDP with this set, `from_pretrained` leaves all but each node's first rank with zeros or nothing.
FIRST_RANK_ALONE = "FSDP_CPU_RAM_EFFICIENT_LOADING"


@dataclass
class Placement:
    """A whole copy on `device`. Without one, the teacher stays where it is."""

    dtype: torch.dtype | None
    device: torch.device | None

    def place(self, model: Module) -> Module:
        """The module to call."""
        return model.to(self.device) if self.device and all(p.is_cpu for p in model.parameters()) else model


@dataclass
class Zero3(Placement):
    zero: Mapping[str, object]
    mpu: object

    def config(self) -> dict[str, object]:
        inherited = ("stage", "offload_param", "memory_efficient_linear")  # "stage" covers the stage3_ limits
        zero: dict[str, Any] = {key: self.zero[key] for key in self.zero if key.startswith(inherited)}
        if (zero.get("offload_param") or {}).get("device") == "nvme":  # the swap folder is the student's
            zero["offload_param"] = {
                "device": "cpu",
                "pin_memory": zero["offload_param"].get("pin_memory", False),
            }
        return {
            "train_micro_batch_size_per_gpu": 1,
            "bf16": {"enabled": self.dtype == torch.bfloat16},
            "fp16": {"enabled": self.dtype == torch.float16},
            "zero_optimization": zero,
        }

    def place(self, model: Module) -> Module:
        import deepspeed

        config = self.config()
        for weight in model.parameters():
            if weight.is_floating_point() and not hasattr(weight, "ds_id"):
                weight.data = weight.data.to(self.dtype)
        # This shards one weight at a time, and leaves `to` only the buffers. An engine would move all first.
        deepspeed.zero.Init(module=model, config_dict_or_path=config)
        # Not by deepspeed.initialize, which adds the student's AutoTP to any config.
        parsed = deepspeed.DeepSpeedConfig(config, self.mpu)
        model = model.to(self.device)
        return deepspeed.DeepSpeedEngine(None, model, mpu=self.mpu, config=config, config_class=parsed)


@dataclass
class Fsdp(Placement):
    """FSDP2 serves a student of either FSDP, and goes block by block so the whole never has to fit."""

    device: torch.device
    group: "dist.ProcessGroup | None"
    """The ranks that share one copy, if it is split."""
    offload: bool

    def place(self, model: Module) -> Module:
        from torch.distributed import device_mesh, fsdp

        alone = os.environ.get(FIRST_RANK_ALONE, "").lower() in ("1", "true", "yes", "on", "y", "t")
        lacking = torch.tensor(int(alone or any(p.is_meta for p in model.parameters())), device=self.device)
        dist.all_reduce(lacking)
        mesh = self.group and device_mesh.DeviceMesh.from_group(self.group, self.device.type)
        policy = fsdp.CPUOffloadPolicy(self.device.type != "cpu") if self.offload else fsdp.OffloadPolicy()
        done: set[torch.Tensor] = set()
        for block in chain(_blocks(model), [model]):
            for tensor in chain(block.parameters(), block.buffers()) if lacking else ():
                if not (is_dtensor(tensor) or tensor in done):
                    self._copy_from_first_rank(tensor)
                    done.add(tensor)
            if mesh:
                fsdp.fully_shard(block, mesh=mesh, reshard_after_forward=True, offload_policy=policy)
        return model if mesh else model.to(self.device)

    def _copy_from_first_rank(self, tensor: torch.Tensor) -> None:
        """In place, so that tied weights stay tied."""
        if tensor.is_meta:
            # This must come before the broadcast, which may hold on to its tensor for a while after.
            empty = torch.empty_like(tensor, device=self.device)
            swap_tensors(tensor, Parameter(empty, False) if isinstance(tensor, Parameter) else empty)
        tensor.data = tensor.data.to(self.device)
        dist.broadcast(tensor.data, src=0)


def _blocks(module: Module) -> Iterator[Module]:
    """The layers of a model's outermost stacks."""
    for child in module.children():
        if isinstance(module, torch.nn.ModuleList) and type(child).forward is not Module.forward:
            yield child
        else:
            yield from _blocks(child)


def placement_like(student: Module, dtype: torch.dtype | None) -> Placement:
    """It holds no reference to the student."""
    weight = next((p for p in student.parameters() if p.is_floating_point()), torch.empty(0))
    dtype = dtype or weight.dtype
    deepspeed, fsdp = sys.modules.get("deepspeed"), sys.modules.get("torch.distributed.fsdp")
    if deepspeed and isinstance(student, deepspeed.DeepSpeedEngine):
        if student.zero_optimization_stage() < 3:
            return Placement(dtype, student.device)
        return Zero3(dtype, student.device, student.config["zero_optimization"], student.mpu)
    for module in student.modules():
        if fsdp and isinstance(module, fsdp.FullyShardedDataParallel):
            whole = module.sharding_strategy == fsdp.ShardingStrategy.NO_SHARD
            group = None if whole else module.process_group
            return Fsdp(dtype, module.compute_device, group, module.cpu_offload.offload_params)
        if fsdp and isinstance(module, fsdp.FSDPModule):
            for shard in filter(is_dtensor, module.parameters()):
                mesh, split = shard.device_mesh, [p.is_replicate() for p in shard.placements].index(False)
                device = torch.device(mesh.device_type)
                return Fsdp(dtype, device, mesh.get_group(split), offload=shard.device.type != device.type)
    return Placement(dtype, weight.device)
