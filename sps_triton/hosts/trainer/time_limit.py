"""Makes an unedited script's Trainers save before a job's time limit, and resume when it is requeued."""

import itertools
import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import wrapt

from ... import requeue
from ..registry import Host, Original, shadowed

HOST = Host("transformers")
TRAIN = HOST.replaces("Trainer", "train", why="On the class, under slurm.sbatch: a requeued job resumes.")
LOAD = HOST.replaces("Trainer", "_load_from_checkpoint", why="It cannot load DTensor shards.")


def follow_job(folder: Path) -> None:
    """From now on, keep the name of each `train` call's newest whole checkpoint in the job's `folder`."""
    # A requeued script makes the same calls of `train` again, so their order tells them apart.
    records = (folder / f"checkpoint-of-train-{call}" for call in itertools.count())
    train = partial(_train, records.__next__)
    wrapt.register_post_import_hook(lambda module: TRAIN.wrap(module.Trainer, train), "transformers.trainer")


def _train(
    next_record: Callable[[], Path],
    original: Original[object],
    trainer: Any,
    resume_from_checkpoint: object = None,
    trial: object = None,
    *args: object,
    **kwargs: object,
) -> object:
    if trial is not None:  # a search draws other trials when it starts again
        return original(trainer, resume_from_checkpoint, trial, *args, **kwargs)
    # The newest folder in output_dir could be half written, or another run's.
    record = next_record()
    saved = requeue.of_first_rank(os.readlink(record) if record.is_symlink() else None)
    # The Trainer neither saves nor loads the shards of such a model, so each rank does that itself.
    if by_rank := trainer.is_distributed_loading_by_transformers:
        LOAD.require(trainer)
    trainer.add_callback(callback := _callback(record, saved, by_rank))
    try:
        with shadowed(trainer, _load_from_checkpoint=lambda *_: None) if by_rank and saved else nullcontext():
            return original(trainer, saved or resume_from_checkpoint, trial, *args, **kwargs)
    finally:
        trainer.remove_callback(callback)


def _callback(record: Path, saved: str | None, by_rank: bool) -> object:
    from transformers import TrainerCallback
    from transformers.trainer import OPTIMIZER_NAME, PREFIX_CHECKPOINT_DIR

    parts = ("model", "optimizer", "lr_scheduler") if by_rank else ()

    def shard(folder: Path | str, args: Any, part: str) -> Path:
        return Path(folder, f"{part}-rank{args.process_index}-of-{args.world_size}.pt")

    class TimeLimit(TrainerCallback):
        leaving = False

        def on_train_begin(self, args: Any, state: Any, control: Any, **held: Any) -> None:
            for part in parts if saved else ():
                held[part].load_state_dict(torch.load(shard(saved or "", args, part), weights_only=True))

        def on_step_end(self, args: Any, state: Any, control: Any, **_: object) -> None:
            if requeue.time_is_up() and not control.should_training_stop:
                self.leaving = control.should_save = True
                args.save_only_model = False

        def on_save(self, args: Any, state: Any, control: Any, **held: Any) -> None:
            if args.save_only_model:
                return
            checkpoint = Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}").absolute()
            for part in parts:
                torch.save(held[part].state_dict(), shard(checkpoint, args, part))
            if by_rank and args.should_save:
                (checkpoint / OPTIMIZER_NAME).unlink()  # every rank would load these, the first one's shards
            requeue.wait_for_all()
            if requeue.is_first_rank():
                (draft := record.with_suffix(".new")).unlink(missing_ok=True)
                draft.symlink_to(checkpoint)
                draft.replace(record)
            # If `train` returned, the script would go on to publish a half-trained model.
            if self.leaving:
                requeue.leave()

    return TimeLimit()
