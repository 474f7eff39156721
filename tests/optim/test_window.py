"""The loss that reaches a step is the loss of its gradient, or the step is refused."""

import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sps_triton import SPS, SPSAdam, set_target, stats
from tests.problems import batches, loss_of, network, train, weights


@pytest.fixture
def setup(device):
    model = network(device)
    return model, SPSAdam(model.parameters(), warmup_steps=0), batches(4, device=device)


def plain(data, **options):
    model = network(data[0][0].device)
    return train(model, SPSAdam(model.parameters(), warmup_steps=0, **options), data)


def thirds(batch):
    return list(zip(batch[0].chunk(3), batch[1].chunk(3), strict=True))


def refused(model, optimizer, match, **arguments):
    before = weights(model)
    with pytest.raises((RuntimeError, TypeError, ValueError), match=match):
        optimizer.step(**arguments)
    assert torch.equal(weights(model), before)


def test_a_closure_is_the_plain_loop(setup):
    model, optimizer, data = setup
    for batch in data:

        def closure(batch=batch):
            optimizer.zero_grad()
            loss = loss_of(model, batch)
            loss.backward()
            return loss

        with torch.no_grad():
            assert optimizer.step(closure).item() == stats(optimizer)["loss"]
    assert torch.equal(weights(model), plain(data))


@pytest.mark.parametrize("target", ["constructor", "backward", "set_target"])
def test_accumulation_is_one_large_batch(setup, target):
    model, optimizer, data = setup
    optimizer.target = 0.6 if target == "constructor" else 99.0
    for batch in data:
        for part in thirds(batch):
            if target == "set_target":
                set_target(optimizer, torch.tensor(0.2))
            loss = loss_of(model, part) / 3
            optimizer.backward(loss, 0.2 if target == "backward" else None)
            loss *= 100  # as a logger might
        optimizer.step()
        model.zero_grad()
    assert stats(optimizer)["target"] == pytest.approx(0.6)
    torch.testing.assert_close(weights(model), plain(data, target=0.6))


def test_a_target_serves_once(setup):
    model, optimizer, data = setup
    set_target(optimizer, 0.7)
    train(model, optimizer, data[:1])
    assert stats(optimizer)["target"] == 0.7
    train(model, optimizer, data[1:2])
    assert stats(optimizer)["target"] == 0


@pytest.mark.parametrize("own", [True, False])
def test_a_micro_batch_without_labels_adds_nothing(device, own):
    model = nn.Linear(2, 3).to(device)
    optimizer = SPS(model.parameters(), target=0.5)
    losses = []
    for label in (1, -100):
        logits = model(torch.ones(1, 2, device=device))
        losses.append(nn.functional.cross_entropy(logits, torch.tensor([label], device=device)) / 2)
        optimizer.backward(losses[-1], (0.25 if label == 1 else math.nan) if own else None)
    optimizer.step()
    assert losses[1].isnan()
    assert (stats(optimizer)["loss"], stats(optimizer)["target"]) == (losses[0].item(), 0.25)


def test_a_missing_loss_is_refused_and_can_then_be_given(setup):
    model, optimizer, data = setup
    loss = loss_of(model, data[0])
    loss.backward()
    refused(model, optimizer, r"step\(loss=loss\)")
    refused(model, optimizer, r"step\(loss=loss\)", closure=loss)
    refused(model, optimizer, "one real number", loss=torch.ones(3))
    refused(model, optimizer, "is a str", loss="2.0")
    optimizer.step(loss=loss)
    assert torch.equal(weights(model), plain(data[:1]))


def test_a_stale_loss_is_refused(setup):
    model, optimizer, data = setup
    first = loss_of(model, data[0])
    first.backward()
    optimizer.step(loss=first)
    optimizer.zero_grad()
    loss_of(model, data[1]).backward()
    refused(model, optimizer, "stale", loss=first)
    refused(model, optimizer, "no loss")


def test_one_loss_for_several_backward_passes_is_refused(setup):
    model, optimizer, data = setup
    for part in thirds(data[0]):
        loss = loss_of(model, part)
        loss.backward()
    refused(model, optimizer, r"3 backward passes.*opt\.backward", loss=loss)
    refused(model, optimizer, r"3 backward passes.*opt\.backward", closure=lambda: loss)


def test_a_backward_that_the_window_missed_is_refused(setup):
    model, optimizer, data = setup
    optimizer.backward(loss_of(model, data[0]))
    refused(model, optimizer, "already has this step's loss", loss=1.0)
    loss_of(model, data[1]).backward()
    refused(model, optimizer, "saw the loss of only 1")


def test_targets_for_only_some_micro_batches_are_refused(setup):
    model, optimizer, data = setup
    optimizer.backward(loss_of(model, data[0]))
    with pytest.raises(RuntimeError, match="some have none"):
        optimizer.backward(loss_of(model, data[1]), 0.1)
    set_target(optimizer, 0.1)
    refused(model, optimizer, "before the backward")


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("through", ["model", "optimizer"])
@pytest.mark.parametrize("recorded", [True, False])
def test_a_discarded_gradient_takes_its_loss_with_it(setup, through, set_to_none, recorded):
    model, optimizer, data = setup
    backward = optimizer.backward if recorded else torch.Tensor.backward
    backward(loss_of(model, data[1]))
    {"model": model, "optimizer": optimizer}[through].zero_grad(set_to_none)
    loss = loss_of(model, data[0])
    backward(loss)
    optimizer.step(loss=None if recorded else loss)
    assert torch.equal(weights(model), plain(data[:1]))


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_blocks_and_gradient_penalties_are_one_backward(device, reentrant):
    shared, head = nn.Linear(4, 4).to(device), nn.Linear(4, 1).to(device)
    optimizer = SPS([*shared.parameters(), *head.parameters()])
    hidden = torch.randn(5, 4, device=device, requires_grad=True)
    for _ in range(3):
        hidden = checkpoint(shared, hidden, use_reentrant=reentrant)
    loss = head(hidden).square().mean()
    (slope,) = torch.autograd.grad(head(hidden.detach()).sum(), head.weight, create_graph=True)
    loss = loss + slope.square().sum()
    loss.backward()
    optimizer.step(loss=loss)
    assert stats(optimizer)["step"] == 1


def test_a_closure_that_passes_over_its_batch_is_a_skipped_step(setup):
    _, optimizer, _ = setup
    optimizer.step(lambda: None)
    assert (stats(optimizer)["step"], stats(optimizer)["skipped"]) == (0, 1)


def test_two_optimizers_keep_their_own_losses(device):
    data = batches(4, device=device)
    models = [network(device), network(device)]
    optimizers = [SPSAdam(model.parameters(), warmup_steps=0) for model in models]
    for pair in zip(data, reversed(data), strict=True):
        for model, optimizer, batch in zip(models, optimizers, pair, strict=True):
            optimizer.backward(loss_of(model, batch))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert torch.equal(weights(models[0]), plain(data))
    assert torch.equal(weights(models[1]), plain(data[::-1]))


def test_stats_of_another_optimizer_is_refused():
    with pytest.raises(TypeError, match="holds no Polyak"):
        stats(torch.optim.AdamW(network().parameters()))
