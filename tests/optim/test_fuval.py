import copy
import io
import math

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from sps_triton import FUVAL, SPS, set_target, stats
from sps_triton.engine.options import BatchTarget
from tests.launch import on_ranks
from tests.problems import batches, loss_of, network, weights

SAMPLES = 10
# The last batch draws one sample twice.
ROWS = [[0, 1, 2, 3], [3, 4, 5, 9], [9, 0, 1, 6], [2, 7, 2, 3]]
OPTIONS = {"lr": 0.7, "weight_step": 0.3, "target_step": 2.0, "target": 0.5}


def sample_loss(model, rows):
    weight = next(model.parameters())
    ((inputs, labels),) = batches(1, SAMPLES, weight.device, weight.dtype)
    return loss_of(model, (inputs[rows], labels[rows]))


def train(model, optimizer, draws):
    for rows in draws:
        optimizer.zero_grad()
        loss = sample_loss(model, rows)
        loss.backward()
        optimizer.step(loss=loss, index=rows)
    return weights(model), optimizer.sample_targets.cpu().clone()


def by_formula(draws, lr=1.0, weight_step=0.5, target_step=0.5, target=0.0, max_step=math.inf):
    model, s = network(dtype=torch.float64), [target] * SAMPLES
    for rows in draws:
        f = sample_loss(model, rows)
        g = torch.autograd.grad(f, list(model.parameters()))
        gap = f.item() - sum(s[i] for i in rows) / len(rows)
        squares = sum(each.square().sum().item() for each in g)
        tau = min(max_step / weight_step, max(gap + target_step, 0) / (target_step + weight_step * squares))
        for p, each in zip(model.parameters(), g, strict=True):
            p.data -= lr * weight_step * tau * each
        for i in set(rows):
            s[i] += lr * target_step * (tau - 1)
    return weights(model), torch.tensor(s, dtype=torch.float64)


def fresh(device="cpu", **options):
    model = network(device, torch.float64)
    return model, FUVAL(model.parameters(), SAMPLES, **options)


@pytest.mark.parametrize("options", [{}, OPTIONS, {"max_step": 0.1}, {"target": 50.0}])
def test_minibatches_follow_the_formula(place, options):
    result = train(*fresh(place.device, backend=place.backend, **options), ROWS)
    torch.testing.assert_close(result, by_formula(ROWS, **options), rtol=1e-12, atol=1e-12)


def test_one_sample_is_given_as_a_number(device):
    torch.testing.assert_close(train(*fresh(device), [4, 7, 4]), by_formula([[4], [7], [4]]))


def test_accumulation_and_closures_take_the_same_step(device):
    model, optimizer = fresh(device, **OPTIONS)
    for half in (ROWS[0][:2], ROWS[0][2:]):
        optimizer.backward(sample_loss(model, half) / 2)
    optimizer.step(index=torch.tensor(ROWS[0], device=device))
    optimizer.zero_grad()
    optimizer.step(lambda: optimizer.backward(sample_loss(model, ROWS[1])), index=ROWS[1])
    result = weights(model), optimizer.sample_targets.cpu()
    torch.testing.assert_close(result, by_formula(ROWS[:2], **OPTIONS))


def test_a_skipped_step_leaves_the_targets(device):
    model, optimizer = fresh(device)
    train(model, optimizer, ROWS[:1])
    optimizer.step(loss=math.inf, index=ROWS[2])
    torch.testing.assert_close(train(model, optimizer, ROWS[1:]), by_formula(ROWS))
    assert stats(optimizer)["skipped"] == 1


def test_a_saved_or_copied_run_continues_exactly(device):
    model, optimizer = fresh(device, **OPTIONS)
    train(model, optimizer, ROWS[:2])
    copies = copy.deepcopy((model, optimizer))
    file = io.BytesIO()
    torch.save((model.state_dict(), optimizer.state_dict()), file)
    loaded = fresh(device, **OPTIONS)
    for each, state in zip(loaded, torch.load(io.BytesIO(file.getvalue())), strict=True):
        each.load_state_dict(state)
    expected = train(model, optimizer, ROWS[2:])
    for pair in (loaded, copies):
        torch.testing.assert_close(train(*pair, ROWS[2:]), expected, rtol=0, atol=0)


def on_two_ranks():
    dist.init_process_group("gloo")
    # One rank has one sample and the other two, so each rank's mean has half the weight.
    draws = [rows[:1] if dist.get_rank() == 0 else rows[1:3] for rows in ROWS]
    model = DistributedDataParallel(network(dtype=torch.float64))
    return train(model, FUVAL(model.parameters(), SAMPLES, **OPTIONS), draws)


def test_ddp_matches_one_process_on_the_global_batch():
    first, second = on_ranks(on_two_ranks, 2)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, by_formula([rows[:1] + rows[:3] for rows in ROWS], **OPTIONS))


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"num_samples": 0}, "the data set's size"),
        ({"num_samples": 2.5}, "the data set's size"),
        ({"weight_step": 0}, "a positive number"),
        ({"target_step": -1.0}, "a positive number"),
        ({"safeguard": True}, "learns its own targets"),
        ({"target": BatchTarget()}, "learns its own targets"),
    ],
)
def test_bad_options_are_refused(options, told):
    with pytest.raises(ValueError, match=told):
        FUVAL(network().parameters(), **{"num_samples": SAMPLES, **options})


@pytest.mark.parametrize(
    ("index", "told"),
    [
        (None, "needs the batch's row numbers"),
        ([], "one integer or more"),
        ([0.0], "one integer or more"),
        ([True, False], "one integer or more"),
        ([-1], "counted from 0"),
        ([SAMPLES], "counted from 0"),
    ],
)
def test_a_bad_index_is_refused_and_the_step_can_be_tried_again(index, told):
    model, optimizer = fresh()
    loss = sample_loss(model, ROWS[0])
    loss.backward()
    with pytest.raises((ValueError, RuntimeError), match=told):
        optimizer.step(loss=loss, index=index)
    optimizer.step(loss=loss, index=ROWS[0])
    torch.testing.assert_close((weights(model), optimizer.sample_targets), by_formula(ROWS[:1]))


def test_a_batch_target_is_refused():
    model, optimizer = fresh()
    set_target(optimizer, 1.0)
    with pytest.raises(RuntimeError, match="learns its own targets"):
        train(model, optimizer, ROWS)


def test_state_of_another_data_set_or_rule_is_refused():
    model, optimizer = fresh()
    with pytest.raises(ValueError, match="same data set"):
        optimizer.load_state_dict(FUVAL(model.parameters(), SAMPLES + 1).state_dict())
    with pytest.raises(ValueError, match="saved by SPS"):
        optimizer.load_state_dict(SPS(model.parameters()).state_dict())
