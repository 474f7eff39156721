"""Clipping and loss scaling both rescale a gradient, and neither may change the step."""

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from sps_triton import SPSAdam, stats
from sps_triton.engine import clipping
from tests.problems import batches, give_gradients, loss_of, network, parameters, train, weights

pytestmark = pytest.mark.filterwarnings("ignore:Gradient clipping")


def plain(rule, data):
    model = network(data[0][0].device)
    return train(model, rule(model.parameters(), warmup_steps=0), data)


@pytest.mark.parametrize("clip", [clip_grad_norm_, clip_grad_value_])
def test_a_clipping_line_changes_nothing(device, rule, clip):
    model, data = network(device), batches(4, device=device)
    optimizer = rule(model.parameters(), warmup_steps=0)
    for batch in data:
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        norm = clip(model.parameters(), 0.01)
        optimizer.step(loss=loss)
        assert clip is clip_grad_value_ or float(norm) == pytest.approx(stats(optimizer)["grad_norm"])
    assert torch.equal(weights(model), plain(rule, data))


def test_other_parameters_are_still_clipped_and_the_user_is_told_once():
    ours, theirs = parameters((9,), (9,))
    give_gradients([ours, theirs], scale=10)
    before = ours.grad.clone()
    optimizer = SPSAdam([ours])
    clipping.announce.cache_clear()
    with pytest.warns(UserWarning, match="clipping is not applied") as told:
        for _ in range(2):
            clip_grad_value_([ours, theirs], 0.5)
    assert len(told) == 1
    assert torch.equal(ours.grad, before) and theirs.grad.abs().max() == 0.5

    torch.optim.SGD([ours], lr=0.1).step()
    clip_grad_value_(ours, 0.5)
    assert ours.grad.abs().max() == 0.5, optimizer


@pytest.mark.parametrize("style", ["step", "unscale_and_clip", "backward"])
def test_a_grad_scaler_changes_nothing_even_when_it_overflows_or_grows(device, rule, style):
    model, data = network(device), batches(5, device=device)
    optimizer = rule(model.parameters(), warmup_steps=0)
    scaler = torch.amp.GradScaler(device, init_scale=1024, growth_interval=2)
    for i, batch in enumerate(data):
        model.zero_grad()
        loss = loss_of(model, batch)
        if style == "backward":
            optimizer.backward(loss, scaler=scaler)
        else:
            scaler.scale(loss).backward()
        if i == 2:
            model[0].weight.grad[0, 0] = torch.inf
        if style == "unscale_and_clip":
            scaler.unscale_(optimizer)
            clip_grad_norm_(model.parameters(), 0.01)
        scaler.step(optimizer, **({} if style == "backward" else {"loss": loss}))
        scaler.update()
    assert stats(optimizer)["skipped"] == 1
    assert torch.equal(weights(model), plain(rule, data[:2] + data[3:]))


def test_a_scaler_that_the_backward_did_not_use_is_refused(device):
    model, (batch,) = network(device), batches(1, device=device)
    optimizer, scaler = SPSAdam(model.parameters(), warmup_steps=0), torch.amp.GradScaler(device)
    with pytest.raises(RuntimeError, match="unscaled loss"):
        optimizer.backward(scaler.scale(loss_of(model, batch)))
    optimizer.backward(scaler.scale(loss_of(model, batch)) / 2)
    with pytest.raises(RuntimeError, match="scaler=scaler"):
        scaler.step(optimizer)

    optimizer.zero_grad()
    optimizer.backward(loss_of(model, batch), scaler=scaler)
    with pytest.raises(RuntimeError, match=r"scaler\.step"):
        optimizer.step()
    scaler.step(optimizer)
    assert torch.equal(weights(model), plain(SPSAdam, [batch]))


def test_a_scaled_loss_given_to_the_step_is_refused(device):
    model, (batch,) = network(device), batches(1, device=device)
    optimizer, scaler = SPSAdam(model.parameters()), torch.amp.GradScaler(device)
    loss = scaler.scale(loss_of(model, batch))
    loss.backward()
    with pytest.raises(RuntimeError, match="unscaled loss"):
        scaler.step(optimizer, loss=loss)


def test_a_tied_weight_is_stepped_once(device, rule):
    results = []
    for twice in (False, True):
        torch.manual_seed(0)
        layer = nn.Linear(6, 6, bias=False).to(device)
        model = nn.Sequential(layer, layer, nn.Linear(6, 3).to(device).requires_grad_(False))
        with pytest.warns(match="duplicate") if twice else torch.enable_grad():
            optimizer = rule([*model.parameters(), *[layer.weight] * twice], warmup_steps=0)
        results.append(train(model, optimizer, batches(3, device=device)))
    assert torch.equal(*results)
