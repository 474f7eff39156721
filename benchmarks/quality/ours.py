"""This package's optimizers, as methods of the benchmarks."""

from collections.abc import Callable
from typing import Any

from benchmarks.quality.training import Method, Schedule, constant, linear_decay
from sps_triton import SPSIMA, SPSAdam


def polyak(rule: Callable[..., Any] = SPSAdam, schedule: Schedule = linear_decay, **options: Any) -> Method:
    return Method(
        build=lambda params, steps: rule(params, **options),
        step=lambda optimizer, loss, target: optimizer.step(loss=loss, target=target),
        schedule=schedule,
    )


# With the settings of their authors' experiments.
PUBLISHED_IMA = polyak(SPSIMA, constant, safeguard=False, momentum=0.9, max_step=1.0)
PUBLISHED_ADAM = polyak(SPSAdam, constant, safeguard=False, betas=(0.9, 0.999), max_step=1.0)
