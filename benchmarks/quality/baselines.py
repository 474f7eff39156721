"""The optimizers that ours are compared with."""

from typing import Any

import torch
from torch import nn

from benchmarks.quality.muon import MuonWithAdamW
from benchmarks.quality.schedule_free import ScheduleFreePlus
from benchmarks.quality.training import Groups, Method, constant, warmup_length, with_warmup


def clipped_step(optimizer: Any, loss: float, target: float) -> None:
    weights = [p for group in optimizer.param_groups for p in group["params"]]
    nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
    optimizer.step()


def adamw(lr: float) -> Method:
    def build(groups: Groups, model: nn.Module, steps: int) -> Any:
        return torch.optim.AdamW(groups, lr, betas=(0.9, 0.95), fused=True)

    return Method(build, clipped_step, with_warmup)


def muon(lr: float) -> Method:
    return Method(lambda groups, model, steps: MuonWithAdamW(groups, lr, model), clipped_step, with_warmup)


def sgd(lr: float) -> Method:
    return Method(
        lambda groups, model, steps: torch.optim.SGD(groups, lr, momentum=0.9), clipped_step, with_warmup
    )


def _prodigy(groups: Groups, model: nn.Module, steps: int) -> Any:
    from prodigyopt import Prodigy

    return Prodigy(groups, betas=(0.9, 0.95), safeguard_warmup=True, use_bias_correction=True)


def schedule_free_plus(decay: float) -> Method:
    return Method(
        lambda groups, model, steps: ScheduleFreePlus(groups, decay, unaveraged=2 * warmup_length(steps)),
        lambda optimizer, loss, target: optimizer.step_from(loss),
        lambda schedule: with_warmup(constant),
    )


PRODIGY = Method(_prodigy, clipped_step, with_warmup)
