"""torch's Muon for the hidden matrices beside AdamW for the rest, as one optimizer with one rate."""

from typing import Any

import torch
from torch import nn


class MuonWithAdamW:
    """Muon's steps are scaled to the size of AdamW's (arXiv 2502.16982), so that the two can share a rate."""

    def __init__(self, groups: list[dict[str, Any]], lr: float, model: nn.Module) -> None:
        *hidden, _head = (layer.weight for layer in model.modules() if isinstance(layer, nn.Linear))
        is_hidden = set(hidden).__contains__

        def those(wanted: bool) -> list[dict[str, Any]]:
            kept = ({**g, "params": [p for p in g["params"] if is_hidden(p) == wanted]} for g in groups)
            return [group for group in kept if group["params"]]

        self.optimizers: list[torch.optim.Optimizer] = [
            torch.optim.Muon(those(True), lr, adjust_lr_fn="match_rms_adamw")
        ]
        if rest := those(False):
            self.optimizers.append(torch.optim.AdamW(rest, lr, betas=(0.9, 0.95), fused=True))
        self.param_groups = [group for each in self.optimizers for group in each.param_groups]

    def step(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()

    def zero_grad(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()
