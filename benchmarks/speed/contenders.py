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
from sps_triton.formulas.packing import BLOCK

BASELINE = "AdamW + clip"


@dataclass(frozen=True)
class Contender:
    build: Callable[[list[Tensor]], Optimizer]
    traffic: tuple[int, int] | None = None
    """How often a step must move an array of the weights' type, and one of the state's."""
    takes_loss: bool = False
    clips: bool = False
    state_dtype: torch.dtype | None = None

    def bytes_moved(self, dtype: torch.dtype) -> float | None:
        """For each weight."""
        if self.traffic is None:
            return None
        wide = self.takes_loss and dtype == torch.float16  # our state is fp32 there
        kept = self.state_dtype or (torch.float32 if wide else dtype)
        state = 1 + 1 / BLOCK if kept == torch.int8 else kept.itemsize
        return self.traffic[0] * dtype.itemsize + self.traffic[1] * state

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
        return step, _bytes_in(list(optimizer.state.values()))


def _bytes_in(value: object) -> int:
    """Peers keep their codes inside objects and tensor subclasses."""
    if type(value) is Tensor:
        return value.nbytes
    if isinstance(value, dict | list):
        return sum(map(_bytes_in, value.values() if isinstance(value, dict) else value))
    return _bytes_in(vars(value)) if hasattr(value, "__dict__") and not callable(value) else 0


def _ours(rule: Any, state_traffic: int, state_dtype: torch.dtype | None = None) -> Contender:
    # g is read twice and x read and written; each tensor of the state is read and written.
    build = partial(rule, weight_decay=0.01, state_dtype=state_dtype)
    return Contender(build, (4, state_traffic), takes_loss=True, state_dtype=state_dtype)


_ADAMW = partial(torch.optim.AdamW, lr=1e-4, fused=True)
_BASELINE = Contender(_ADAMW, (6, 4), clips=True)
_EIGHT_BITS = _ours(SPSAdam, 4, torch.int8)


def contenders(dtype: torch.dtype) -> dict[str, Contender]:
    """Fused AdamW and ours."""
    halved = {"SPSAdam, bf16 state": _ours(SPSAdam, 4, torch.bfloat16)} if dtype != torch.bfloat16 else {}
    return {
        BASELINE: _BASELINE,
        "AdamW": Contender(_ADAMW, (3, 4)),
        "SPSAdam": _ours(SPSAdam, 4),
        **halved,
        "SPSAdam, 8-bit state": _EIGHT_BITS,
        "SPSIMA": _ours(SPSIMA, 2),
        "SPS": _ours(SPS, 0),
    }


def _peer(path: str, *, takes_loss: bool = False, clips: bool = False, **options: object) -> Contender:
    module, _, name = path.rpartition(".")

    def build(params: list[Tensor]) -> Optimizer:
        return getattr(import_module(module), name)(params, **options)

    return Contender(build, takes_loss=takes_loss, clips=clips)


def peers() -> dict[str, Contender]:
    """The optimizers that also choose their step, and the AdamWs with 8-bit state, that are installed."""
    packages = {
        "prodigyopt": ("Prodigy", _peer("prodigyopt.Prodigy")),
        "momo": ("MoMo-Adam", _peer("momo.MomoAdam", takes_loss=True)),
        "flashoptim": (
            "FlashOptim + clip",
            _peer("flashoptim.FlashAdamW", clips=True, master_weight_bits=None),
        ),
        "bitsandbytes": ("bitsandbytes + clip", _peer("bitsandbytes.optim.AdamW8bit", clips=True)),
        "torchao": ("torchao + clip", _peer("torchao.optim.AdamW8bit", clips=True)),
    }
    installed = dict(peer for package, peer in packages.items() if find_spec(package))
    return {
        BASELINE: _BASELINE,
        "SPSAdam": _ours(SPSAdam, 4),
        "SPSAdam, 8-bit state": _EIGHT_BITS,
        **installed,
    }
