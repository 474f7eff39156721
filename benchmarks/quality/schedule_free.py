"""ScheduleFree+ (Defazio, arXiv 2605.19095), a peer that also takes a Polyak step."""

import math

import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from benchmarks.quality.training import Groups

MOMENTUM, BETA2, INTERPOLATION, NORM_MEMORY = 0.9, 0.95, 0.9, 0.9


class ScheduleFreePlus(torch.optim.Optimizer):
    """Adam moves z, x is a mean of z, and the weights y lie between the two until `eval`.

    The step is [f + β⟨g, z − x⟩]₊ over a running mean of √(π/2)·‖g‖₁. The decay of the first group's weights
    goes with the step's square. The mean starts after `unaveraged` steps, and weighs step t by t.
    """

    def __init__(self, groups: Groups, decay: float, unaveraged: int) -> None:
        super().__init__(groups, {"lr": 1.0})
        self.weights = [p for group in groups for p in group["params"]]
        self.z = parameters_to_vector(self.weights).detach()
        self.x, self.y = self.z.clone(), self.z.clone()
        vector_to_parameters(self.y, self.weights)
        self.m, self.v, self.decay = torch.zeros(3, len(self.z))
        self.decay[: sum(p.numel() for p in groups[0]["params"])] = decay
        self.unaveraged, self.t = unaveraged, 0
        self.norm = self.longest = self.total = 0.0

    @torch.no_grad()
    def step_from(self, loss: float) -> None:
        t = self.t = self.t + 1
        g = parameters_to_vector(torch.zeros_like(p) if p.grad is None else p.grad for p in self.weights)
        self.norm += (1 - NORM_MEMORY) * (math.sqrt(math.pi / 2) * float(g.abs().sum()) - self.norm)
        gap = max(loss + float(g @ (self.z - self.y)), 0.0)
        step = self.param_groups[0]["lr"] * gap * (1 - NORM_MEMORY**t) / max(self.norm, 1e-30)
        self.m.lerp_(g, 1 - MOMENTUM)
        self.v.lerp_(g * g, 1 - BETA2)
        direction = self.m / (1 - MOMENTUM**t) / ((self.v / (1 - BETA2**t)).sqrt() + 1e-8)
        self.z -= step * (direction + step * self.decay * self.y)
        self.longest = max(self.longest, step)
        weight = t * self.longest**2 * (t > self.unaveraged)
        self.total += weight
        self.x.lerp_(self.z, weight / self.total if self.total else 1.0)
        torch.lerp(self.z, self.x, INTERPOLATION, out=self.y)

    def eval(self) -> None:
        self.y.copy_(self.x)
