"""The optimizers that ours are compared with. None decays its weights, as ours by default do not."""

from typing import Any

import torch
from torch import nn

from benchmarks.quality.training import Method, Schedule, constant, linear_decay, warmup_length, with_warmup

WARMUP_AND_DECAY = with_warmup(linear_decay)


def clipped_step(optimizer: Any, loss: float, target: float) -> None:
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0, foreach=True)
    optimizer.step()


def plain_step(optimizer: Any, loss: float, target: float) -> None:
    optimizer.step()


def adamw(lr: float, schedule: Schedule = WARMUP_AND_DECAY) -> Method:
    def build(params: list[nn.Parameter], steps: int) -> Any:
        return torch.optim.AdamW(params, lr, betas=(0.9, 0.95), weight_decay=0.0, fused=True)

    return Method(build, clipped_step, schedule)


def sgd(lr: float, schedule: Schedule) -> Method:
    return Method(lambda params, steps: torch.optim.SGD(params, lr, momentum=0.9), clipped_step, schedule)


def _prodigy(params: list[nn.Parameter], steps: int) -> Any:
    from prodigyopt import Prodigy

    return Prodigy(params)


def _momo_adam(params: list[nn.Parameter], steps: int) -> Any:
    from momo import MomoAdam

    return MomoAdam(params)


def _schedule_free(params: list[nn.Parameter], steps: int) -> Any:
    from schedulefree import AdamWScheduleFree

    return AdamWScheduleFree(params, warmup_steps=warmup_length(steps))


PEERS = {
    "Prodigy": Method(_prodigy, plain_step, linear_decay),
    "MoMo-Adam": Method(_momo_adam, lambda opt, loss, _: opt.step(loss=torch.tensor(loss)), WARMUP_AND_DECAY),
    "schedule-free": Method(_schedule_free, plain_step, constant),
}
