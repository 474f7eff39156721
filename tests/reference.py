"""The methods in float64, written from their formulas and sharing no code with the package."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass, field

import torch


@dataclass
class Default:
    """The default rule's step size. `width` and `fresh` are what its survey should find."""

    width: float
    fresh: bool
    age: int = 0
    means: Counter = field(default_factory=Counter)
    last: float = 0.0

    def follow(self, name, value, memory=10):
        self.means[name] += (value - self.means[name]) / min(self.age, memory)

    def observe(self, f, target, norm, grad_norm, power):
        """The factor on this step's gradient, of which N is of degree `power`."""
        means = self.means
        self.age += 1
        clip = min(1, divide(max(2 * means["length"], 0.2 * means["peak"]), grad_norm) or 1)
        self.follow("length", clip * grad_norm)
        self.follow("norm", clip**power * norm)
        means["peak"] = max(means["peak"], means["length"])
        counted = clip * min(abs(f), 10 * (f - target) if f > target else math.inf)
        self.follow("loss", min(counted, 10 * means["loss"] or counted))
        self.follow("change", min(1, divide(abs(f - self.last), means["loss"])) * (self.age > 1), 30)
        means["unrest"] += means["change"] ** 2
        self.follow("past", means["loss"], 100)
        self.last = f
        return clip

    def step_size(self, unit):
        means = self.means
        cap, floor, reach = (1.2, 0.25, 6.0) if self.fresh else (0.7, 0.005, 0.55)
        if self.fresh and means["change"]:
            cap = min(cap, 0.15 / math.sqrt(means["change"]))
        floor *= min(1, 10 * divide(means["length"], means["peak"]))
        cap, floor = (divide(bound / self.width, unit) for bound in (cap, floor))
        return max(floor, min(cap, reach * divide(means["loss"], means["norm"]))) / math.sqrt(
            1 + means["unrest"] / 200
        )

    def staleness(self):
        return max(0, divide(self.means["loss"], self.means["past"]) - 1.05 - self.means["change"])

    def ramp(self):
        return min(1, self.age / (100 if self.fresh else 15))


def width_of(shapes):
    shapes = [shape for shape in shapes if math.prod(shape)]
    matrices = [shape for shape in shapes if len(shape) > 1 and not (len(shape) == 3 and shape[2] > 7)]
    sides = [math.sqrt(math.prod(sorted(shape)[-2:])) for shape in matrices or shapes]
    taps = [math.prod(sorted(shape)[:-2]) if matrices else 1 for shape in matrices or shapes]
    logs = [math.log(side * count**0.25) for side, count in zip(sides, taps, strict=True)]
    return math.exp(statistics.fmean(logs, list(map(math.sqrt, sides))))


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
    fresh: bool = False
    default: Default | None = None

    def __post_init__(self):
        groups, self.groups, self.x, self.d, self.v = self.groups, [], [], [], []
        self.params, self.surveyed, self.most = [], set(), 0
        for group in groups:
            self.add_group(group)

    def survey(self):
        """The bounds are set again, and the ramp restarts, whenever more weights train than ever before."""
        trained = {i: x.shape for i, x in enumerate(self.x) if self.params[i].requires_grad}
        if trained.keys() <= self.surveyed:
            return
        self.surveyed, count = set(trained), sum(map(math.prod, trained.values()))
        if count > self.most:
            means = self.default.means if self.default else Counter()
            self.most, self.default = count, Default(width_of(trained.values()), self.fresh, means=means)

    def add_group(self, group):
        first = len(self.x)
        self.params += group["params"]
        for parameter in group["params"]:
            self.x.append(parameter.detach().to("cpu", torch.float64, copy=True))
            self.d.append(torch.zeros_like(self.x[-1]))
            self.v.append(torch.zeros_like(self.x[-1]))
        defaults = {"lr": 1.0, "weight_decay": 0.0, "momentum": 0.8, "betas": (0.8, 0.95), "eps": 1e-8}
        self.groups.append({**defaults, **group, "params": range(first, len(self.x))})

    def step(self, gradients, f, target=0.0):
        """`gradients` has one entry, which may be None, for each weight tensor."""
        g = [None if each is None else each.detach().to("cpu", torch.float64) for each in gradients]
        if self.safeguard:
            self.survey()
        if not (math.isfinite(f - target) and all(each is None or each.isfinite().all() for each in g)):
            return
        self.t += 1
        t, adam = self.t, self.rule == "SPSAdam"
        live = [(group, i) for group in self.groups for i in group["params"] if g[i] is not None]
        top = max(group["lr"] for group in self.groups)

        def second_moment(group, i, g):
            beta2 = group["betas"][1]
            v = beta2 * self.v[i] + (1 - beta2) * g**2
            return v, (v / (1 - beta2**t)).sqrt() + group["eps"]

        norm, inner, squares, weights = 0.0, 0.0, 0.0, 0
        for group, i in live:
            terms = g[i] ** 2
            if adam:
                terms = g[i].abs() if self.safeguard else terms / second_moment(group, i, g[i])[1]
            norm += divide(group["lr"], top) * float(terms.sum())
            inner += float((g[i] * self.d[i]).sum())
            squares += float((g[i] ** 2).sum())
            weights += g[i].numel() * (group["lr"] > 0)

        if self.safeguard:
            clip = self.default.observe(f, target, norm, math.sqrt(squares), 1 if adam else 2)
            self.mean_norm, ramp = self.default.means["norm"], self.default.ramp()
        else:
            self.mean_norm += max(0.05, 1 / t) * (norm - self.mean_norm)
            clip, ramp = 1, 1
        unit = 1 if adam else math.sqrt(divide(self.mean_norm, weights))
        polyak = self.default.step_size(unit) if self.safeguard else divide(max(f - target + inner, 0), norm)
        if self.warmup_steps is not None:
            ramp = min(1, t / self.warmup_steps) if self.warmup_steps else 1
        polyak = min(self.max_step, polyak) * ramp
        self.step_size = top * polyak

        for group, i in live:
            direction = clip * g[i]
            if adam:
                self.v[i], root = second_moment(group, i, direction)
                direction = direction / root
            momentum = self.momentum(group)
            if momentum == "average":
                alpha, beta = 1 / (1 + t), 1
            elif self.safeguard:
                alpha, beta = min(max(12 / (t + 60), 2**-9) + self.default.staleness(), 0.5), momentum
            else:
                alpha, beta = 1 - momentum, 1
            # The weights are β·average + (1 − β)·z, and the average moves α of the way to z.
            z = self.x[i] + self.d[i]
            average = z - self.d[i] / beta if beta else z
            z = z - group["lr"] * polyak * (direction + group["weight_decay"] * unit * self.x[i])
            average = (1 - alpha) * average + alpha * z
            self.x[i] = beta * average + (1 - beta) * z
            self.d[i] = z - self.x[i]

    def momentum(self, group):
        return {"SPS": 0.0, "SPSIMA": group["momentum"], "SPSAdam": group["betas"][0]}[self.rule]
