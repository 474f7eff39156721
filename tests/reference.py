"""The methods in float64, written from their formulas and sharing no code with the package."""

import math
from dataclasses import dataclass, field

import torch


@dataclass
class Tracked:
    """The default rule's stand-in for the gap."""

    now: float = 0.0
    old: float = 0.0
    level: float = 0.0

    def excess(self, f, gap, t):
        scale = max(abs(self.level), self.now)
        if scale > 0:
            gap = min(max(gap, self.now - 10 * scale), self.now + 10 * scale)
            f = min(max(f, self.level - 10 * scale), self.level + 10 * scale)
        self.now += 16 / (t + 15) * (gap - self.now)
        self.old += 2 / (t + 1) * (gap - self.old)
        self.level += 16 / (t + 15) * (f - self.level)
        scale = max(abs(self.level), self.now)
        reach = min(0.4 * scale, max(6 * (self.old - self.now), 0.4 * math.sqrt(16 / t) * scale))
        return reach + divide(reach, max(self.now, reach)) * (gap - self.now)


def divide(a, b):
    return a / b if b else 0.0


@dataclass
class Reference:
    """Steps float64 copies of the weights. `groups` are dicts of `params`, and of `lr` and the like."""

    rule: str
    groups: list
    safeguard: bool = True
    warmup_steps: int | None = None
    max_step: float = math.inf
    t: int = 0
    mean_norm: float = 0.0
    step_size: float = 0.0
    tracked: Tracked = field(default_factory=Tracked)

    def __post_init__(self):
        groups, self.groups, self.x, self.d, self.v = self.groups, [], [], [], []
        for group in groups:
            self.add_group(group)
        if self.warmup_steps is None:
            self.warmup_steps = 100 if self.safeguard else 0

    def add_group(self, group):
        first = len(self.x)
        for parameter in group["params"]:
            self.x.append(parameter.detach().to("cpu", torch.float64, copy=True))
            self.d.append(torch.zeros_like(self.x[-1]))
            self.v.append(torch.zeros_like(self.x[-1]))
        defaults = {"lr": 1.0, "weight_decay": 0.0, "momentum": 0.8, "betas": (0.8, 0.95), "eps": 1e-8}
        self.groups.append({**defaults, **group, "params": range(first, len(self.x))})

    def step(self, gradients, f, target=0.0):
        """`gradients` has one entry, which may be None, for each weight tensor."""
        g = [None if each is None else each.detach().to("cpu", torch.float64) for each in gradients]
        if not (math.isfinite(f - target) and all(each is None or each.isfinite().all() for each in g)):
            return
        self.t += 1
        t, adam = self.t, self.rule == "SPSAdam"
        live = [(group, i) for group in self.groups for i in group["params"] if g[i] is not None]
        top = max(group["lr"] for group in self.groups)

        direction, norm, inner, weights = {}, 0.0, 0.0, 0
        for group, i in live:
            direction[i] = g[i]
            if adam:
                beta2 = group["betas"][1]
                self.v[i] = beta2 * self.v[i] + (1 - beta2) * g[i] ** 2
                direction[i] = g[i] / ((self.v[i] / (1 - beta2**t)).sqrt() + group["eps"])
            norm += divide(group["lr"], top) * float((g[i] * direction[i]).sum())
            inner += float((g[i] * self.d[i]).sum())
            weights += g[i].numel() * (group["lr"] > 0)

        self.mean_norm += max(0.05, 1 / t) * (norm - self.mean_norm)
        gap = f - target
        if self.safeguard:
            gap, norm = self.tracked.excess(f, gap, t), max(norm, self.mean_norm)
        ramp = min(1, t / self.warmup_steps) if self.warmup_steps else 1
        polyak = ramp * min(self.max_step, divide(max(gap + inner, 0), norm))
        self.step_size = top * polyak

        for group, i in live:
            decay = group["weight_decay"] * (1 if adam else math.sqrt(divide(self.mean_norm, weights)))
            momentum = {"SPS": 0.0, "SPSIMA": group["momentum"], "SPSAdam": group["betas"][0]}[self.rule]
            alpha = 1 / (1 + t) if momentum == "average" else 1 - momentum
            self.d[i] = self.d[i] - group["lr"] * polyak * (direction[i] + decay * self.x[i])
            self.x[i] = self.x[i] + alpha * self.d[i]
            self.d[i] = (1 - alpha) * self.d[i]
