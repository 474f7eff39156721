"""This package's optimizers, as methods of the benchmarks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from benchmarks.quality.training import Method
from sps_triton import SPSIMA, SPSAdam, SPSMuon


def polyak(rule: Callable[..., Any] = SPSAdam, **options: Any) -> Method:
    return Method(
        build=lambda groups, model, steps: rule(groups, **options),
        step=lambda optimizer, loss, target: optimizer.step(loss=loss, target=target),
    )


MUON = replace(polyak(), build=lambda groups, model, steps: SPSMuon(groups, model=model))

# With the settings of their authors' experiments.
PUBLISHED_IMA = polyak(SPSIMA, safeguard=False, momentum=0.9, max_step=1.0)
PUBLISHED_ADAM = polyak(SPSAdam, safeguard=False, betas=(0.9, 0.999), max_step=1.0)
