"""What a requeued job resumes from. tests/integrations/test_slurm.py has the time limit itself."""

import itertools
import os
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import transformers

from sps_triton import requeue
from sps_triton.hosts.trainer import time_limit
from tests import language
from tests.hosts import hosts
from tests.launch import on_ranks


class Preempted(Exception):
    pass


class Steps(transformers.TrainerCallback):
    def __init__(self, dies_at):
        self.taken, self.dies_at = [], dies_at

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.dies_at:
            raise Preempted
        self.taken.append(state.global_step)


@pytest.fixture
def train(tmp_path, monkeypatch):
    """`train.requeue()` stands for the script starting again."""
    monkeypatch.setenv(requeue.FOLDER_VARIABLE, str(tmp_path))

    def run(output, dies_at=None, **changes):
        steps = Steps(dies_at)
        args = {"output_dir": str(tmp_path / output), "save_strategy": "steps", "save_steps": 2, **changes}
        trainer = hosts.trainer(args=args, callbacks=[steps])
        trainer.train = partial(
            time_limit._train,
            lambda: tmp_path / f"record{next(run.calls)}",
            transformers.Trainer.train,
            trainer,
        )
        return steps.taken, hosts.train(trainer)

    run.requeue = lambda: setattr(run, "calls", itertools.count())
    run.requeue()
    return run


def test_each_call_of_train_resumes_from_its_own_last_whole_checkpoint(train, tmp_path):
    _, unbroken = train("first")
    with pytest.raises(Preempted):
        train("second", dies_at=4)
    (tmp_path / "second" / "checkpoint-4").mkdir()  # as if it had died while saving
    train.requeue()
    assert train("first")[0] == []
    taken, resumed = train("second")
    assert taken == [3, 4, 5, 6]
    language.assert_identical(resumed, unbroken)


def test_a_checkpoint_without_the_optimizer_is_not_resumed(train):
    with pytest.raises(Preempted):
        train("output", dies_at=4, save_only_model=True)
    train.requeue()
    assert train("output", save_only_model=True)[0] == [1, 2, 3, 4, 5, 6]


GRIDS = {"tensor": {"tp_size": 2}, "fsdp": {"fsdp_size": 2}}


def sharded_at_load(student, grid, ours):
    """A run that meets the time limit in mid-epoch and is started again, and one that does not."""
    from transformers.distributed import DistributedConfig

    folder = Path(f"{grid}-{ours}").absolute()
    folder.mkdir(exist_ok=True)

    def start(record, last_step=None):
        hosts.reset()
        shape = DistributedConfig(**GRIDS[grid])
        model = transformers.AutoModelForCausalLM.from_pretrained(student, distributed_config=shape)
        args = {"output_dir": str(folder), "data_ranks": GRIDS[grid].get("fsdp_size", 1)}
        given = {} if ours else {"optimizers": (None, None)}
        trainer = hosts.trainer(network=model, args=args, callbacks=[steps := Steps(None)], **given)
        with (
            mock.patch.object(requeue, "time_is_up", lambda: trainer.state.global_step == last_step),
            mock.patch.object(requeue, "leave", mock.Mock(side_effect=Preempted)),
        ):
            time_limit._train(lambda: folder / record, transformers.Trainer.train, trainer)
        return {"weights": language.weights(model), "steps": steps.taken}

    with pytest.raises(Preempted):
        start("broken", last_step=4)
    return start("broken"), start("unbroken")


def on_two_ranks(student):
    hosts.pretend_gpus()
    cases = itertools.product(GRIDS, (True, False))
    return hosts.each({case: partial(sharded_at_load, student, *case) for case in cases})


def test_a_model_that_was_sharded_at_load_resumes_bit_for_bit_with_our_optimizer_or_adamw(tmp_path):
    language.model().save_pretrained(tmp_path)
    for rank in on_ranks(on_two_ranks, 2, os.fspath(tmp_path)):
        for result in rank.values():
            assert not isinstance(result, str), result
            resumed, unbroken = result
            assert resumed["steps"] == [5, 6]
            language.assert_identical(resumed, unbroken)
