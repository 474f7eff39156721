"""A small regression for the scripts beside it. Like them, it knows nothing of sps_triton."""

import json
import os
import sys
from pathlib import Path

import torch
from torch import nn

STEPS, BATCH = 12, 8


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1))

    def forward(self, inputs, labels):
        predicted = self.layers(inputs.to(self.layers[0].weight.dtype)).float().squeeze(1)
        return {"loss": (predicted - labels).square().mean()}


def batch(step, rank=0, ranks=1):
    inputs = torch.randn(BATCH, 5, generator=torch.Generator().manual_seed(step)).chunk(ranks)[rank]
    return {"inputs": inputs, "labels": inputs[:, 0] - inputs[:, 1] * inputs[:, 2]}


def weights(network):
    return torch.cat([p.detach().float().flatten() for p in network.parameters()]).tolist()


def report(**results):
    """Leave this rank's results, and what it was started with, in the working directory."""
    results.update(arguments=sys.argv[1:], environment=dict(os.environ))
    Path(f"rank{os.environ.get('RANK', 0)}.json").write_text(json.dumps(results))
