"""An ordinary Trainer script, which would train with AdamW and never saves or resumes."""

import os
import time
from pathlib import Path

import problem
import torch.distributed as dist
from transformers import Trainer, TrainerCallback, TrainingArguments

# On several CPU ranks, Transformers 5.17 would load any optimizer's state to "cpu:0", which torch refuses.
os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
steps = []


class Pause(TrainerCallback):
    """Holds a batch job at its third step until the time limit is announced."""

    def on_step_end(self, args, state, control, **_):
        steps.append(state.global_step)
        if state.global_step == 3 and "SPS_JOB_FOLDER" in os.environ:
            Path("paused").touch()
            while not Path(os.environ["SPS_JOB_FOLDER"], "time-is-up").exists():
                time.sleep(0.05)


model = problem.Network()
batches = [problem.batch(step) for step in range(problem.STEPS)]
data = [{name: batch[name][i] for name in batch} for batch in batches for i in range(problem.BATCH)]
args = TrainingArguments(
    "output",
    use_cpu=True,
    per_device_train_batch_size=problem.BATCH // int(os.environ.get("WORLD_SIZE", 1)),
    num_train_epochs=1,
    train_sampling_strategy="sequential",
    lr_scheduler_type="constant",
    save_strategy="no",
    save_only_model=True,
    report_to=[],
    disable_tqdm=True,
)
trainer = Trainer(model, args, train_dataset=data, callbacks=[Pause])
trainer.train()
problem.report(weights=problem.weights(model), steps=steps)
if dist.is_initialized():
    dist.destroy_process_group()
