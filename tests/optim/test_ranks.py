"""Plain torch on several ranks."""

import contextlib
import math

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from sps_triton import SPS, SPSIMA, SPSAdam, stats
from tests.launch import on_ranks
from tests.problems import assert_same_stats, batches, loss_of, network, train, weights

RANKS = 3
CASES = [(SPS, torch.float32), (SPSIMA, torch.float32), (SPSAdam, torch.float32), (SPSAdam, torch.bfloat16)]


def mine(batch):
    return [tensor.chunk(RANKS)[dist.get_rank()] for tensor in batch]


def accumulated(rule, dtype):
    model = DistributedDataParallel(network(dtype=dtype))
    optimizer = rule(model.parameters(), warmup_steps=0, target=0.1, weight_decay=0.1)
    for batch in batches(5, dtype=dtype):
        for i, half in enumerate(zip(*(tensor.chunk(2) for tensor in mine(batch)), strict=True)):
            with contextlib.nullcontext() if i else model.no_sync():
                optimizer.backward(loss_of(model, half) / 2)
        optimizer.step()
        optimizer.zero_grad()
    return weights(model), stats(optimizer)


def poisoned(bad):
    model = DistributedDataParallel(network())
    optimizer = SPSAdam(model.parameters(), warmup_steps=0)
    for i, batch in enumerate(batches(4)):
        optimizer.zero_grad()
        loss = loss_of(model, mine(batch))
        loss.backward()
        if (i, dist.get_rank()) == (1, 1):
            model.module[0].bias.grad[0] = math.nan
        optimizer.step(loss=bad if (i, dist.get_rank()) == (2, 2) else loss)
    return weights(model), stats(optimizer)


def class_loss(model, batch, ignored=False):
    labels = torch.full_like(batch[1].argmax(1), -100) if ignored else batch[1].argmax(1)
    return torch.nn.functional.cross_entropy(model(batch[0]), labels)


def unlabelled():
    """The last rank's labels are all ignored, so its loss is NaN and its gradient zero."""
    model = DistributedDataParallel(network())
    optimizers = SPS(model.parameters(), safeguard=False, target=0.1), SPSAdam(model.parameters())
    for optimizer, batch in zip(optimizers, batches(2), strict=True):
        optimizer.backward(class_loss(model, mine(batch), ignored=dist.get_rank() == RANKS - 1))
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def unsynchronised(**options):
    model = network()
    try:
        return train(model, SPSAdam(model.parameters(), **options), [mine(batch) for batch in batches(2)])
    except RuntimeError as error:
        return str(error), weights(model)


def collectives():
    model = network()
    with torch.profiler.profile(record_shapes=True) as profile:
        train(model, SPSAdam(model.parameters()), batches(4))
    return [event.input_shapes for event in profile.events() if event.name.startswith("gloo:")]


def every_case():
    dist.init_process_group("gloo")
    results = {case: accumulated(*case) for case in CASES}
    results.update({bad: poisoned(float(bad)) for bad in ("inf", "nan")})
    results.update(collectives=collectives(), unlabelled=unlabelled())
    return {**results, "apart": unsynchronised(), "local": unsynchronised(process_group="local")}


@pytest.fixture(scope="module")
def results():
    return on_ranks(every_case, RANKS)


@pytest.mark.parametrize("case", CASES)
def test_replicas_stay_bit_identical(results, case):
    for result in results[1:]:
        assert torch.equal(result[case][0], results[0][case][0])
        assert result[case][1] == results[0][case][1]


@pytest.mark.parametrize("case", CASES[:3])
def test_ddp_with_accumulation_matches_one_process(results, case):
    model = network()
    optimizer = case[0](model.parameters(), warmup_steps=0, target=0.1, weight_decay=0.1)
    torch.testing.assert_close(results[0][case][0], train(model, optimizer, batches(5)), rtol=0, atol=1e-5)
    assert_same_stats(results[0][case][1], stats(optimizer), rel=1e-4)


@pytest.mark.parametrize("bad", ["inf", "nan"])
def test_a_bad_value_on_one_rank_skips_the_step_on_all(results, bad):
    model = network()
    expected = train(model, SPSAdam(model.parameters(), warmup_steps=0), batches(4)[::3])
    for result in results:
        torch.testing.assert_close(result[bad][0], expected, rtol=0, atol=1e-5)
        assert result[bad][1]["skipped"] == 2


def test_a_rank_with_no_labels_leaves_the_step_of_the_others(results):
    model = network()
    optimizers = SPS(model.parameters(), safeguard=False, target=0.1), SPSAdam(model.parameters())
    for optimizer, batch in zip(optimizers, batches(2), strict=True):
        optimizer.backward(class_loss(model, [tensor[:8] for tensor in batch]))
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(results[0]["unlabelled"], weights(model), rtol=0, atol=1e-5)


def test_each_step_has_one_small_collective(results):
    shapes = results[0]["collectives"]
    assert len(shapes) == 4 + 1  # and the survey of the weights has one
    assert all(math.prod(shape[0]) < 32 for shape in shapes)


def test_ranks_that_are_not_replicas_are_refused_unless_local(results):
    for rank, result in enumerate(results):
        message, after = result["apart"]
        assert "process_group=" in message
        assert torch.equal(after, weights(network()))
        model = network()
        data = [[tensor.chunk(RANKS)[rank] for tensor in batch] for batch in batches(2)]
        assert torch.equal(result["local"], train(model, SPSAdam(model.parameters()), data))
