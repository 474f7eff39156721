import itertools
import os
from pathlib import Path

import pytest
import torch.distributed as dist

from sps_triton import requeue
from tests.launch import on_ranks


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(requeue.FOLDER_VARIABLE, str(tmp_path))
    monkeypatch.setattr(requeue, "_watch", requeue._Watch())
    return tmp_path


def test_outside_a_job_time_is_never_up(monkeypatch):
    monkeypatch.delenv(requeue.FOLDER_VARIABLE, raising=False)
    monkeypatch.setattr(requeue, "of_first_rank", pytest.fail)
    assert not any(requeue.time_is_up() for _ in range(200))


@pytest.mark.parametrize(("seconds", "looks", "delay"), [(0.001, 20, 100), (1, 210, 5), (60, 1000, 1)])
def test_looks_are_rare_and_the_answer_prompt_at_any_pace(folder, monkeypatch, seconds, looks, delay):
    clock, agreed = [0.0], []
    monkeypatch.setattr(requeue.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(requeue, "_watch", requeue._Watch())
    monkeypatch.setattr(requeue, "of_first_rank", lambda value: agreed.append(value) or value)

    def step():
        clock[0] += seconds
        return requeue.time_is_up()

    assert not any(step() for _ in range(1000))
    assert len(agreed) <= looks
    (folder / requeue.TIME_IS_UP).touch()
    assert any(step() for _ in range(delay))
    assert step()


def stop_when_told():
    dist.init_process_group("gloo")
    # Each rank has a folder of its own, as if the second node's view of it lagged.
    folder = Path(os.environ["RANK"]).resolve()
    folder.mkdir()
    os.environ[requeue.FOLDER_VARIABLE] = str(folder)
    for step in itertools.count():
        if step == 10 and dist.get_rank() == 0:
            (folder / requeue.TIME_IS_UP).touch()
        if requeue.time_is_up():
            break
    with pytest.raises(SystemExit) as left:
        requeue.leave()
    return step, left.value.code, (folder / requeue.UNFINISHED).exists()


def test_all_ranks_stop_at_one_step_and_ask_to_be_requeued():
    (step, *first), (other_step, *second) = on_ranks(stop_when_told, 2)
    assert step == other_step >= 10
    assert (first, second) == ([0, True], [0, False])
