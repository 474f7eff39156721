"""This package's optimizers, with their defaults."""

from typing import Any

from torch import nn

import sps_triton


def build(name: str, groups: list[dict[str, Any]], lr: float, model: nn.Module) -> Any:
    return getattr(sps_triton, name)(groups, lr, **({"model": model} if name == "SPSMuon" else {}))
