"""torch.distributed.checkpoint, which cannot load a full state dict into an optimizer that has no tensors."""

import dataclasses
from typing import Any

import torch.distributed as dist

from ...optim import find_optimizer
from ..registry import Host, Original


@Host("torch").patch(
    "torch.distributed.checkpoint.state_dict:_load_optim_state_dict",
    why="It cannot load a full state dict into SPS, which has no tensors.",
    otherwise="torch stops such a load.",
)
def _load(original: Original[None], *args: Any, **kwargs: Any) -> None:
    listed = args[1] if len(args) == 4 and isinstance(args[1], tuple) else ()
    ours = find_optimizer(listed[0]) if len(listed) == 1 else None
    if ours is None or ours.STATE_KEYS:
        return original(*args, **kwargs)
    model, optimizers, saved, info = args
    if info.full_state_dict and not info.fsdp_modules:
        if info.broadcast_from_rank0:
            dist.broadcast_object_list(box := [saved], src=0)
            saved = box[0]
        info = dataclasses.replace(info, full_state_dict=False)
    return original(model, optimizers, saved, info, **kwargs)
