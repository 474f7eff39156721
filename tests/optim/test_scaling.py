"""Clipping and loss scaling both rescale a gradient, and neither may change the step."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from sps_triton import SPS, SPSAdam, stats
from sps_triton.hosts.registry import SEAMS
from sps_triton.hosts.torch import clipping
from tests.launch import environment
from tests.problems import batches, give_gradients, loss_of, network, parameters, train, weights

pytestmark = pytest.mark.filterwarnings("error")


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


def test_other_parameters_are_still_clipped():
    ours, theirs = parameters((9,), (9,))
    give_gradients([ours, theirs], scale=10)
    before = ours.grad.clone()
    optimizer = SPSAdam([ours])
    clip_grad_value_([ours, theirs], 0.5)
    assert torch.equal(ours.grad, before) and theirs.grad.abs().max() == 0.5

    torch.optim.SGD([ours], lr=0.1).step()
    clip_grad_value_(ours, 0.5)
    assert ours.grad.abs().max() == 0.5, optimizer


IMPORTED_FIRST = """
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_ as by_value, clip_grads_with_norm_
import sps_triton

def clipped(p):
    p.grad = torch.full((4,), 3.0)
    norm = clip_grad_norm_(p, 1.0)
    by_value([p], 0.25)
    clip_grads_with_norm_([p], 3.0, norm)
    return norm, p.grad[0]

p = torch.zeros(4, requires_grad=True)
print(*map(float, torch.compile(clipped, backend="eager", fullgraph=True)(p)))
optimizer = sps_triton.SPS([p], safeguard=False)
print(*map(float, clipped(p)), *map(float, torch.compile(clipped, backend="eager")(p)))
"""


def test_clipping_that_was_imported_first_or_is_compiled_spares_ours_alone():
    printed = subprocess.check_output([sys.executable, "-c", IMPORTED_FIRST], env=environment(), text=True)
    assert list(map(float, printed.split())) == pytest.approx([6, 0.125, 6, 3, 6, 3])


def test_a_torch_that_clips_another_way_stops_only_the_published_rule_and_no_constructor(monkeypatch):
    seam = next(seam for seam in SEAMS if seam.names == ("clip_grad_value_",))
    monkeypatch.setitem(clipping.HOST._unplaced, seam, "torch")
    model = network()
    train(model, SPS(model.parameters()), batches(1))
    published = SPS(model.parameters(), safeguard=False)
    with pytest.raises(RuntimeError, match=r"changed or removed \S+clip_grad_value_"):
        train(model, published, batches(1))


def test_a_scaler_that_hands_its_scale_over_by_another_name_is_refused():
    model, (batch,) = network(), batches(1)
    optimizer, scaler = SPSAdam(model.parameters()), torch.amp.GradScaler("cpu")
    optimizer.register_step_pre_hook(lambda optimizer, *_: delattr(optimizer, "grad_scale"))
    optimizer.backward(loss_of(model, batch), scaler=scaler)
    with pytest.raises(RuntimeError, match=r"changed or removed Optimizer\.grad_scale"):
        scaler.step(optimizer)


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
