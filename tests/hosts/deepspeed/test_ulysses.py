"""Under sequence parallelism the ranks' losses add up, as their gradients do."""

import pytest
import torch
import torch.distributed as dist

from sps_triton import SPSAdam, Teacher, stats
from tests import language
from tests.hosts import hosts
from tests.hosts.deepspeed.rounds import launch
from tests.hosts.deepspeed.runs import (
    OFFLOAD,
    Case,
    assert_matches,
    criterion,
    engine_for,
    error_of,
    micro_batches,
    network,
    one_process,
    outcome,
)
from tests.language import assert_same_run

CASES = {f"zero{stage}": Case(stage) for stage in (0, 1, 2, 3)}
CASES |= {"offload": Case(2, zero=OFFLOAD), "published": Case(3, params={"safeguard": False, "target": 2.0})}
LENGTH, ROWS = 16, 4


def on_a_mesh(case, whole=False):
    """Two ranks share each batch, whose rows stand for the tokens of a sequence."""
    config = case.config() | {"sequence_parallel_size": 2, "data_parallel_size": dist.get_world_size() // 2}
    engine = engine_for(case, config=config)
    for step in range(case.steps):
        for inputs, labels in micro_batches(step, case.accumulation, dist.get_rank(), dist.get_world_size()):
            part = criterion(engine(inputs), labels) / 2
            if whole:
                dist.all_reduce(total := part.detach().clone(), group=engine.get_sequence_parallel_group())
                part = part - part.detach() + total
            engine.backward(part)
            engine.step()
    return outcome(engine)


def refusals():
    model, config = network(), Case().config() | {"sequence_parallel_size": 2, "data_parallel_size": 2}
    del config["optimizer"]
    taught = SPSAdam(model.parameters(), target=Teacher(network()))
    return error_of(on_a_mesh, Case(), whole=True), error_of(
        engine_for, Case(), model, config=config, optimizer=taught
    )


def tokens():
    return torch.randint(2, 20, (ROWS, LENGTH), generator=torch.Generator().manual_seed(0))


def under_the_trainer():
    """With DeepSpeed's own attention and data loader."""
    from accelerate import ParallelismConfig
    from accelerate.utils import DeepSpeedSequenceParallelConfig

    hosts.pretend_gpus()
    handler = DeepSpeedSequenceParallelConfig(sp_seq_length_is_variable=True, sp_attn_implementation="sdpa")
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 1000},
    }
    args = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "num_train_epochs": 1}
    args |= {"parallelism_config": ParallelismConfig(sp_backend="deepspeed", sp_size=2, sp_handler=handler)}
    data = [{"input_ids": row, "labels": row, "position_ids": torch.arange(LENGTH)} for row in tokens()]
    args |= {"deepspeed": config, "lr_scheduler_type": "constant", "average_tokens_across_devices": False}
    return hosts.train(
        hosts.trainer(args=args, train_dataset=data, data_collator=torch.utils.data.default_collate)
    )


@pytest.fixture(scope="module")
def results():
    four = {name: (on_a_mesh, case) for name, case in CASES.items()} | {"refusals": (refusals,)}
    return launch((4, four), (2, {"trainer": (under_the_trainer,)}), imports=["transformers.trainer"])


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_for_each_of_two_sequences_match_one_process(results, name):
    assert_matches(results[name], one_process(CASES[name]))


def test_a_loss_that_may_be_the_whole_and_a_teacher_are_refused(results):
    for whole, taught in results["refusals"]:
        assert "Give each rank's own part" in whole and "use a number as the target" in taught


def test_the_trainer_with_ulysses_attention_matches_the_plain_loop(results):
    model = language.model()
    start, optimizer, history = language.weights(model), SPSAdam(model.parameters(), **language.OPTIONS), []
    for row in tokens()[:, None]:
        optimizer.backward(model(row, labels=row).loss)
        optimizer.step()
        optimizer.zero_grad()
        history.append(stats(optimizer))
    expected = {"start": start, "weights": language.weights(model), "history": history}
    assert_same_run(hosts.result([{"run": run} for run in results["trainer"]], "run"), expected)
