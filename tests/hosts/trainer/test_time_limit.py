"""What a requeued job resumes from. tests/integrations/test_slurm.py has the time limit itself."""

import itertools
from functools import partial

import pytest
import transformers

from sps_triton import requeue
from sps_triton.hosts.trainer import time_limit
from tests import language
from tests.hosts import hosts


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
        trainer.train = partial(time_limit._train, tmp_path, transformers.Trainer.train, trainer)
        return steps.taken, hosts.train(trainer)

    run.requeue = lambda: monkeypatch.setattr(time_limit, "_calls", itertools.count())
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
