"""Ranks with uneven inputs under `DistributedDataParallel.join()`."""

from contextlib import nullcontext
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from sps_triton import SPSAdam, stats
from tests.launch import on_ranks
from tests.problems import assert_same_stats, batches, loss_of, network, weights

# The steps of each rank in each epoch. One rank misses even the run's first step.
EPOCHS = [(0, 3, 2), (2, 1, 3), (2, 2, 2)]
CASES = list(product([True, False], repeat=2))


def optimizers(model, split):
    parameters = list(model.parameters())
    parts = [parameters[:2], parameters[2:]] if split else [parameters]
    return [SPSAdam(part, warmup_steps=0, target=0.1) for part in parts]


def finish(each, loss):
    for optimizer in each:
        optimizer.step(loss=loss)
        optimizer.zero_grad()


def share(batch, rank):
    return [tensor.chunk(3)[rank] for tensor in batch]


def joined(divide, split):
    model, rank = DistributedDataParallel(network()), dist.get_rank()
    each = optimizers(model, split)
    for steps in EPOCHS:
        with model.join(divide_by_initial_world_size=divide):
            for batch in batches(steps[rank]):
                total = 0
                for i, half in enumerate(zip(*(t.chunk(2) for t in share(batch, rank)), strict=True)):
                    # DDP would shrink an earlier average by the share of the ranks that have joined.
                    with model.no_sync() if divide and i == 0 else nullcontext():
                        (loss := loss_of(model, half) / 2).backward()
                    total += loss.item()
                finish(each, total)
    return weights(model), stats(each[0])


def every_case():
    dist.init_process_group("gloo")
    return {case: joined(*case) for case in CASES}


@pytest.fixture(scope="module")
def results():
    return on_ranks(every_case, 3)


@pytest.mark.parametrize(("divide", "split"), CASES)
def test_uneven_inputs_match_one_process_and_the_replicas_stay_equal(results, divide, split):
    model = network()
    each = optimizers(model, split)
    for steps in EPOCHS:
        for i, batch in enumerate(batches(max(steps))):
            losses = [loss_of(model, share(batch, rank)) for rank in range(3) if i < steps[rank]]
            (loss := sum(losses) / (3 if divide else len(losses))).backward()
            finish(each, loss)
    for result in results:
        assert torch.equal(result[divide, split][0], results[0][divide, split][0])
        torch.testing.assert_close(result[divide, split][0], weights(model), rtol=0, atol=1e-5)
        assert_same_stats(result[divide, split][1], stats(each[0]), rel=1e-4)
