"""The training script's side of a job that stops before its time limit, and goes on when it is requeued.

The batch script catches the scheduler's signal and leaves a file in the job's folder. A file reaches the
ranks under every launcher, whereas torchrun and DeepSpeed answer a signal by killing them.
"""

import itertools
import json
import os
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist

# integrations/launchers/slurm.sbatch has the same three names.
FOLDER_VARIABLE = "SPS_JOB_FOLDER"
TIME_IS_UP = "time-is-up"
UNFINISHED = "unfinished"

# Agreeing on an answer takes a round trip over the network, so quick steps go by without a look.
_SECONDS_BETWEEN_LOOKS = 5.0
_MOST_CALLS_BETWEEN_LOOKS = 100


def job_folder() -> Path | None:
    """The folder that lasts through a job's requeues, if the batch script made one."""
    name = os.environ.get(FOLDER_VARIABLE)
    return Path(name) if name else None


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def of_first_rank(value: Any) -> Any:
    """The first rank's `value`, on every rank: nodes see a change to a shared file at different times.

    It goes through the ranks' store, because NCCL would need each rank to have chosen its GPU.
    """
    if dist.group.WORLD is None:
        return value
    store, key = dist.group.WORLD.get_group_store(), f"sps-triton/requeue/{next(_watch.messages)}"
    if is_first_rank():
        store.set(key, json.dumps(value))
    return json.loads(store.get(key))


def wait_for_all() -> None:
    if dist.is_initialized():
        dist.barrier()


class _Watch:
    def __init__(self) -> None:
        self.messages = itertools.count()
        self.calls = 0
        self.due = 1
        self.looked = time.monotonic()

    def look(self, folder: Path) -> bool:
        self.calls += 1
        if self.calls < self.due:
            return False
        now = time.monotonic()
        fitting = int(_SECONDS_BETWEEN_LOOKS * self.calls / max(now - self.looked, 1e-9))
        up = is_first_rank() and (folder / TIME_IS_UP).exists()
        due = 1 if up else min(fitting, 2 * self.calls, _MOST_CALLS_BETWEEN_LOOKS)
        up, self.due = of_first_rank((up, due))
        self.calls, self.looked = 0, now
        return up


_watch = _Watch()


def time_is_up() -> bool:
    """Whether to save a checkpoint now and `leave`. Call it on every rank after each step: all agree.

    Outside a batch job it is always False, and communicates nothing.
    """
    folder = job_folder()
    return folder is not None and _watch.look(folder)


def leave() -> NoReturn:
    """End the script on every rank, and have the job requeued. Call it once the checkpoint is saved."""
    wait_for_all()
    if is_first_rank() and (folder := job_folder()) is not None:
        (folder / UNFINISHED).touch()
    if dist.is_initialized():
        dist.destroy_process_group()
    sys.exit(0)
