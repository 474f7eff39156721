"""The optimizers that are timed, each as a training loop calls it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import cycle
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sps_triton import SPS, SPSIMA, SPSAdam

BASELINE = "AdamW + clip"


@dataclass(frozen=True)
class Contender:
    build: Callable[[list[Tensor]], Optimizer]
    traffic: tuple[int, int] | None = None
    """How often a step must move an array of the weights' type, and one of the state's."""
    takes_loss: bool = False
    clips: bool = False
    state_dtype: torch.dtype | None = None

    def bytes_moved(self, dtype: torch.dtype) -> int | None:
        """For each weight."""
        if self.traffic is None:
            return None
        return self.traffic[0] * dtype.itemsize + self.traffic[1] * (self.state_dtype or dtype).itemsize

    def start(self, params: list[Tensor]) -> tuple[Callable[[], None], int]:
        """A step that has been taken once, and the bytes of state that it keeps."""
        optimizer = self.build(params)
        group = optimizer.param_groups[0]
        losses = cycle(torch.linspace(3, 2, 7, device=params[0].device))

        def step() -> None:
            group["lr"] *= 0.9999  # as a scheduler does
            if self.clips:
                torch.nn.utils.clip_grad_norm_(params, 1.0)
            optimizer.step(**({"loss": next(losses)} if self.takes_loss else {}))

        step()
        kept = [
            value for state in optimizer.state.values() if isinstance(state, dict) for value in state.values()
        ]
        return step, sum(value.nbytes for value in kept if isinstance(value, Tensor))


def _ours(rule: Any, state_traffic: int, state_dtype: torch.dtype | None = None) -> Contender:
    # g is read twice and x read and written; each tensor of the state is read and written.
    build = partial(rule, weight_decay=0.01, state_dtype=state_dtype)
    return Contender(build, (4, state_traffic), takes_loss=True, state_dtype=state_dtype)


def contenders(dtype: torch.dtype) -> dict[str, Contender]:
    """Ours and fused AdamW, and in fp32 the other self-tuning optimizers that are installed."""
    adamw = partial(torch.optim.AdamW, lr=1e-4, fused=True)
    chosen = {
        "SPS": _ours(SPS, 0),
        "SPSIMA": _ours(SPSIMA, 2),
        "SPSAdam": _ours(SPSAdam, 4),
        "AdamW": Contender(adamw, (3, 4)),
        BASELINE: Contender(adamw, (6, 4), clips=True),
    }
    if dtype == torch.float32:
        chosen["SPSIMA, bf16 state"] = _ours(SPSIMA, 2, torch.bfloat16)
        chosen["SPSAdam, bf16 state"] = _ours(SPSAdam, 4, torch.bfloat16)
        if find_spec("prodigyopt"):
            chosen["Prodigy"] = Contender(import_module("prodigyopt").Prodigy)
        if find_spec("momo"):
            chosen["MoMo-Adam"] = Contender(import_module("momo").MomoAdam, takes_loss=True)
    return chosen
