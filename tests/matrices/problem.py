"""A network with each kind of weight, and Muon written plainly to compare with."""

import torch
from torch import nn

from sps_triton import SPSMuon, stats
from sps_triton.matrices.polar import COEFFICIENTS

STEPS, ROWS = 4, 24
# With a smaller eps, Adam gives whole steps to gradients that are nothing but rounding.
OPTIONS = {"warmup_steps": 2, "weight_decay": 0.1, "eps": 1e-3}


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.maps = nn.Parameter(torch.randn(5, 9, 9) / 3)

    def forward(self, x):
        return torch.einsum("bi,eoi->beo", x, self.maps).tanh().mean(1)


class Network(nn.Module):
    """Its sizes are odd, so that shards are uneven, and some rank has nothing of `narrow`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(11, 6)
        self.conv = nn.Conv1d(6, 4, 3)
        self.up, self.down = nn.Linear(8, 14), nn.Linear(14, 9)
        self.twins = nn.Sequential(*(nn.Sequential(nn.Linear(9, 9), nn.Tanh()) for _ in range(3)))
        self.experts = Experts()
        self.narrow = nn.Linear(9, 2)
        self.head = nn.Linear(11, 11)

    def forward(self, ids):
        x = self.conv(self.table(ids).mT).flatten(1)
        x = self.down(self.up(x).tanh())
        x = x + self.twins(x) + self.experts(x)
        return self.head(torch.cat([x, self.narrow(x)], 1))


def loss_of(model, step, rank=0, ranks=1, device=None):
    ids = torch.randint(11, (ROWS, 4), generator=torch.Generator().manual_seed(step)).chunk(ranks)[rank]
    ids = ids.to(device or next(model.parameters()).device)
    return nn.functional.cross_entropy(model(ids).float(), ids[:, 0])


def train(model, optimizer, steps=range(STEPS), rank=0, ranks=1):
    for step in steps:
        optimizer.backward(loss_of(model, step, rank, ranks))
        optimizer.step()
        optimizer.zero_grad()


def one_process(steps=range(STEPS), **options):
    model = Network()
    train(model, optimizer := SPSMuon(model, process_group="local", **OPTIONS | options), steps)
    return {"weights": model.state_dict(), "stats": stats(optimizer)}


def flat(weights):
    return torch.cat([weights[name].flatten().cpu() for name in Network().state_dict()])


def assert_close(found, expected, tolerance=1e-4):
    """Relative to how far the weights moved."""
    moved = flat(expected["weights"]) - flat(Network().state_dict())
    assert moved.norm() > 0.01
    assert (flat(found["weights"]) - flat(expected["weights"])).norm() <= tolerance * moved.norm()
    assert abs(found["stats"]["step_size"] / expected["stats"]["step_size"] - 1) <= tolerance


def polar(matrix):
    """The five maps, on the singular values themselves."""
    u, sigma, vt = torch.linalg.svd(matrix.double(), full_matrices=False)
    sigma = sigma / sigma.norm(dim=-1, keepdim=True)
    for a, b, c in COEFFICIENTS:
        sigma = a * sigma + b * sigma**3 + c * sigma**5
    return (u * sigma.unsqueeze(-2)) @ vt
