"""What the parts of the adapter share. A protocol here is also the list of names that binding checks."""

from collections.abc import Callable
from typing import Any, Protocol, get_type_hints

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module

from ..registry import Host, Seam

HOST = Host("deepspeed")


def declare(owner: str, protocol: type, why: str) -> Seam:
    return HOST.uses(owner, *get_type_hints(protocol), why=why)


def nothing(*args: object, **kwargs: object) -> None:
    """Stands in for a pass of DeepSpeed's that the Polyak step has made needless."""


class ZeroParameter(Tensor):
    """What stage 3 adds to a parameter. Only the type checker uses this class."""

    ds_numel: int
    ds_tensor: Tensor
    ds_process_group: ProcessGroup
    partition_numel: Callable[[], int]


class Settings(Protocol):
    _param_dict: dict[str, Any]
    gradient_clipping: float
    zero_force_ds_cpu_optimizer: bool


class Engine(Protocol):
    _config: Settings
    _replicated_kv_reducers: list[object]
    module: Module
    device: torch.device
    optimizer: object
    lr_scheduler: object
    mpu: object
    param_names: dict[Tensor, str]
    dp_world_size: int
    data_parallel_group: ProcessGroup
    expert_data_parallel_group: dict[str, ProcessGroup]
    sequence_parallel_size: int
    seq_data_parallel_group: ProcessGroup
    get_sequence_parallel_group: Callable[[], ProcessGroup]
    pipeline_parallelism: bool
    has_moe_layers: bool
    gradient_average: bool
    gradient_accumulation_steps: Callable[[], int]
    fp16_enabled: Callable[[], bool]
    torch_autocast_enabled: Callable[[], bool]
    torch_autocast_dtype: Callable[[], torch.dtype]
    torch_autocast_z0_gradscaler: torch.amp.GradScaler | None


SETTINGS = declare("DeepSpeedConfig", Settings, "Clipping is turned off, and offload keeps our optimizer.")
ENGINE = declare("DeepSpeedEngine", Engine, "They say which ranks hold copies of a weight or see the loss.")
