"""Makes an unedited script's Trainers save before a job's time limit, and resume when it is requeued."""

import itertools
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

from ... import requeue
from .host import HOST

# A requeued script makes the same calls of `train` again, so their order tells them apart.
_calls = itertools.count()


def follow_job(folder: Path) -> None:
    """From now on, keep the name of each `train` call's newest whole checkpoint in the job's `folder`."""

    def install(module: ModuleType) -> None:
        HOST.patch(getattr(module, "Trainer", module), "train", partial(_train, folder))

    wrapt.register_post_import_hook(install, "transformers.trainer")


def _train(
    folder: Path,
    original: Callable[..., Any],
    trainer: Any,
    resume_from_checkpoint: Any = None,
    trial: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if trial is not None:  # a search draws other trials when it starts again
        return original(trainer, resume_from_checkpoint, trial, *args, **kwargs)
    # The newest folder in output_dir could be half written, or another run's.
    record = folder / f"checkpoint-of-train-{next(_calls)}"
    saved = requeue.of_first_rank(os.readlink(record) if record.is_symlink() else None)
    callback = _callback(record)
    trainer.add_callback(callback)
    try:
        return original(trainer, saved or resume_from_checkpoint, trial, *args, **kwargs)
    finally:
        trainer.remove_callback(callback)


def _point(record: Path, checkpoint: Path) -> None:
    draft = record.with_suffix(".new")
    draft.unlink(missing_ok=True)
    draft.symlink_to(checkpoint.absolute())
    draft.replace(record)


def _callback(record: Path) -> Any:
    from transformers import TrainerCallback
    from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

    class TimeLimit(TrainerCallback):
        leaving = False

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if requeue.time_is_up() and not control.should_training_stop:
                self.leaving = control.should_save = True
                args.save_only_model = False

        def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if args.save_only_model:
                return
            requeue.wait_for_all()
            if requeue.is_first_rank():
                _point(record, Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"))
            # If `train` returned, the script would go on to publish a half-trained model.
            if self.leaving:
                requeue.leave()

    return TimeLimit()
