"""Small things to optimise, and ways to compare the results."""

import pytest
import torch
from torch import nn

from tests.reference import Reference


def parameters(*shapes, dtype=torch.float32, device="cpu"):
    return [nn.Parameter(torch.randn(shape).to(device, dtype)) for shape in shapes]


def give_gradients(params, scale=0.1):
    for p in params:
        p.grad = torch.empty_like(p).copy_(scale * torch.randn(p.shape))


def with_reference(rule, groups, backend="auto", **options):
    """An optimizer and its float64 twin."""
    groups = groups if isinstance(groups[0], dict) else [{"params": groups}]
    options.setdefault("fresh", True)
    shared = {
        name: options[name] for name in options.keys() & {"safeguard", "fresh", "warmup_steps", "max_step"}
    }
    reference = Reference(rule.__name__, [{**options, **group} for group in groups], **shared)
    return rule(groups, backend=backend, **options), reference


def listed(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def step_both(optimizer, reference, loss, target=None):
    reference.step([p.grad for p in listed(optimizer)], loss, target or 0.0)
    optimizer.step(loss=loss, target=target)


def assert_follows(optimizer, reference, steps=5):
    """Each weight is within a rounding of its type, at its own size or at 1, for each step."""
    params = listed(optimizer)
    arithmetic = 1e-13 if all(p.dtype == torch.float64 for p in params) else 1e-6
    for p, x in zip(params, reference.x, strict=True):
        tolerance = steps * max(arithmetic, torch.finfo(p.dtype).eps)
        torch.testing.assert_close(p.detach().cpu().double(), x, rtol=tolerance, atol=tolerance)


def network(device="cpu", dtype=torch.float32):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(6, 17), nn.Tanh(), nn.Linear(17, 3)).to(device, dtype)


def batches(count, size=12, device="cpu", dtype=torch.float32):
    inputs = torch.randn(count, size, 6, generator=torch.Generator().manual_seed(2)).to(device, dtype)
    return [(x, 3 * x[:, :3].sin()) for x in inputs]


def loss_of(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def train(model, optimizer, data):
    """The plain loop."""
    for batch in data:
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step(loss=loss)
    return weights(model)


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


def assert_same_stats(found, wanted, rel):
    assert found["bound"] == wanted["bound"]
    numbers = [{key: float(side[key]) for key in side.keys() - {"bound"}} for side in (found, wanted)]
    assert numbers[0] == pytest.approx(numbers[1], rel=rel)
