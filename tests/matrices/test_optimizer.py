import copy
import gc
import math
import weakref

import pytest
import torch
from torch import nn

from sps_triton import SPSAdam, SPSMuon, stats
from sps_triton.matrices import schedule
from tests.matrices.problem import OPTIONS, Network, assert_close, flat, loss_of, one_process, polar, train


def outcome(model, optimizer):
    return {"weights": model.state_dict(), "stats": stats(optimizer)}


@pytest.mark.parametrize("bucket", [100, schedule.BUCKET])
def test_matrices_take_their_orthogonalised_momentum_and_the_rest_adams_step(place, bucket, monkeypatch):
    monkeypatch.setattr(schedule, "BUCKET", bucket)
    model = Network().to(place.device)
    optimizer = SPSMuon(model, backend=place.backend, **OPTIONS)
    twin = copy.deepcopy(model)
    adam = SPSAdam(twin.parameters(), **OPTIONS)
    others = {"table.weight", "head.weight"}
    momenta = {name: 0 for name, p in model.named_parameters() if p.ndim > 1 and name not in others}
    expected = {name: p.detach().double() for name, p in model.named_parameters()}
    for step in range(3):
        loss = loss_of(model, step)
        loss.backward()
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            theirs.grad = ours.grad.clone()
        optimizer.step(loss=loss)
        adam.step(loss=loss)
        eta = stats(adam)["step_size"] * optimizer.tracker.values()["gain"]
        for name in momenta:
            g = model.get_parameter(name).grad.double()
            momenta[name] = 0.9 * momenta[name] + 0.1 * g
            ahead = 0.9 * momenta[name] + 0.1 * g
            matrix = ahead.flatten(1) if name == "conv.weight" else ahead
            direction = 0.2 * math.sqrt(max(matrix.shape[-2:])) * polar(matrix).view_as(g)
            expected[name] = expected[name] - eta * (direction + 0.1 * expected[name])
        optimizer.zero_grad()
    for name, found in model.named_parameters():
        wanted = expected[name].float() if name in momenta else twin.get_parameter(name)
        torch.testing.assert_close(found, wanted, msg=name)


@pytest.mark.parametrize(("dtype", "size"), [(None, 4), (torch.bfloat16, 2), (torch.int8, 1)])
def test_a_matrix_keeps_one_tensor_and_a_run_resumes_bit_for_bit(dtype, size, device):
    def start():
        model = Network().to(device)
        return model, SPSMuon(model, state_dtype=dtype, **OPTIONS)

    (model, optimizer), (second, resumed) = start(), start()
    train(model, optimizer, range(2))
    kept = {key: tensor for key, tensor in optimizer.state[model.up.weight].items() if key != "scales"}
    assert [(key, tensor.nbytes) for key, tensor in kept.items()] == [("exp_avg", size * 8 * 14)]
    assert "exp_avg_sq" in optimizer.state[model.head.weight]
    second.load_state_dict(model.state_dict())
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    third, copied = copy.deepcopy((model, optimizer))
    for pair in ((model, optimizer), (second, resumed), (third, copied)):
        train(*pair, range(2, 4))
        assert torch.equal(flat(pair[0].state_dict()), flat(model.state_dict()))
    assert_close(outcome(model, optimizer), one_process(), {4: 1e-4, 2: 0.05, 1: 0.2}[size])


def test_a_loss_scale_changes_nothing_and_an_overflow_leaves_no_trace(device):
    model, scaler = Network().to(device), torch.amp.GradScaler(device, init_scale=2.0**12, growth_interval=1)
    optimizer = SPSMuon(model, **OPTIONS)
    for step, factor in [(0, 1), (1, 1), (1, math.inf), (2, 1), (3, 1)]:
        optimizer.backward(loss_of(model, step) * factor, scaler=scaler)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert stats(optimizer)["skipped"] == 1
    assert_close(outcome(model, optimizer), one_process())


def test_a_matrix_moves_only_in_the_steps_in_which_it_has_a_gradient():
    model = Network()
    model.down.requires_grad_(False)
    optimizer = SPSMuon(model, **OPTIONS)
    for step, (up, down) in enumerate([(True, False), (False, False), (True, True)]):
        model.down.requires_grad_(down)
        before = [layer.weight.clone() for layer in (model.up, model.down)]
        optimizer.backward(loss_of(model, step))
        if not up:
            model.up.weight.grad = None
        optimizer.step()
        optimizer.zero_grad()
        assert [
            not torch.equal(a, b.weight) for a, b in zip(before, (model.up, model.down), strict=True)
        ] == [up, down]
    assert list(optimizer.state[model.down.weight]) == ["exp_avg"]


def test_a_group_overrides_the_module_also_in_the_middle_of_a_run():
    model = Network()
    rest = [p for p in model.parameters() if p is not model.head.weight and p is not model.up.weight]
    groups = [{"params": [model.head.weight], "muon": True}, {"params": [model.up.weight], "muon": False}]
    optimizer = SPSMuon([*groups, {"params": rest}], model=model)
    train(model, optimizer, range(1))
    assert [len(optimizer.state[layer.weight]) for layer in (model.head, model.up, model.down)] == [1, 2, 1]
    optimizer.param_groups[0]["muon"], optimizer.param_groups[1]["muon"] = False, True
    train(model, optimizer, range(1))
    assert [len(optimizer.state[layer.weight]) for layer in (model.head, model.up, model.down)] == [2, 1, 1]


def test_the_layout_in_memory_does_not_matter():
    model = Network()
    for layer in (model.up, model.conv):
        layer.weight = nn.Parameter(layer.weight.detach().mT.contiguous().mT)
    train(model, optimizer := SPSMuon(model, **OPTIONS))
    assert_close(outcome(model, optimizer), one_process())


def test_a_model_may_be_converted_in_a_run():
    model = Network()
    train(model, optimizer := SPSMuon(model, **OPTIONS), range(2))
    train(model.double(), optimizer, range(2, 4))
    assert_close(outcome(model.float(), optimizer), one_process())


def test_without_the_model_it_says_what_to_write_and_changes_nothing():
    model = Network()
    with pytest.raises(ValueError, match=r"write SPSMuon\(model\)"):
        train(model, SPSMuon(model.parameters()))
    assert torch.equal(flat(model.state_dict()), flat(Network().state_dict()))


@pytest.mark.parametrize(
    "bad",
    [{"safeguard": False}, {"momentum": "average"}, {"momentum": 1}, {"muon": "yes"}, {"model": "gpt2"}],
)
def test_a_bad_argument_is_named(bad):
    with pytest.raises((ValueError, TypeError), match=next(iter(bad))):
        SPSMuon(Network().parameters(), **bad)


def test_it_does_not_keep_alive_the_weights_that_a_host_replaces():
    model = Network()
    optimizer, old = SPSMuon(model), weakref.ref(model.up.weight)
    model.up.weight = nn.Parameter(model.up.weight.detach().clone())
    optimizer.param_groups[0]["params"] = list(model.parameters())
    assert old() is None
    train(model, optimizer, range(1))
    assert list(optimizer.state[model.up.weight]) == ["exp_avg"]


def test_its_memory_is_freed_without_a_collection():
    model = Network()
    train(model, optimizer := SPSMuon(model))
    gc.disable()
    try:
        plan = weakref.ref(optimizer.stepper.plan)
        del optimizer
        assert plan() is None
    finally:
        gc.enable()
