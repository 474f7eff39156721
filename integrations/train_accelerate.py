"""Trains a small GPT in a plain Accelerate loop, with a teacher's loss as its target and no learning rate.

    python tokenize_text.py book.txt data/book
    accelerate launch --config_file accelerate/fsdp.yaml train_accelerate.py --data data/book --output run

The loop is Accelerate's own. Run the same command again to resume.
"""

import argparse
import math
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from datasets import load_from_disk
from student import new_student
from torch.utils.data import DataLoader

import sps_triton
from sps_triton import Column, SPSAdam, Teacher, requeue


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True, help="a folder from tokenize_text.py or sps-triton score")
    parser.add_argument("--teacher", default="distilbert/distilgpt2", help="default: %(default)s")
    parser.add_argument("--column", help="read the teacher's losses from this column")
    parser.add_argument("--steps", type=int, default=500, help="optimizer steps (default: %(default)s)")
    parser.add_argument("--batch-size", type=int, default=4, help="on each rank (default: %(default)s)")
    parser.add_argument("--accumulation", type=int, default=2, help="micro-batches (default: %(default)s)")
    parser.add_argument("--output", type=Path, default=requeue.job_folder(), help="save and resume here")
    parser.add_argument("--save-every", type=int, default=200, help="steps (default: %(default)s)")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.batch_size, arguments.accumulation, arguments.save_every) < 1:
        parser.error("the numbers must be at least 1")
    return arguments


def save(accelerator: Accelerator, output: Path, step: int) -> None:
    """A checkpoint gets its name once it is whole, so a job that dies here resumes from the one before."""
    unfinished = output / "unfinished-step"
    accelerator.save_state(unfinished)
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        unfinished.rename(output / f"step-{step}")
    accelerator.wait_for_everyone()


def main() -> None:
    arguments = parse_arguments()
    steps, output = arguments.steps, arguments.output
    accelerator = Accelerator(
        gradient_accumulation_steps=arguments.accumulation, step_scheduler_with_optimizer=False
    )
    set_seed(0)
    data = load_from_disk(arguments.data)["train"]
    data = data.with_format("torch", columns=["input_ids", "labels", *filter(None, [arguments.column])])
    model, _ = new_student(arguments.teacher, context=len(data[0]["input_ids"]))

    target = Column(arguments.column) if arguments.column else Teacher(arguments.teacher)
    optimizer = SPSAdam(model.parameters(), target=target)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)

    # The whole run's order of examples, so that a resumed run can skip what it has seen.
    examples = steps * arguments.accumulation * arguments.batch_size * accelerator.num_processes
    order = torch.cat([torch.randperm(len(data)) for _ in range(math.ceil(examples / len(data)))])[:examples]
    loader = DataLoader(data, arguments.batch_size, sampler=order.tolist(), generator=torch.Generator())
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

    step = (
        max((int(path.name.removeprefix("step-")) for path in output.glob("step-*")), default=0)
        if output
        else 0
    )
    if step:
        accelerator.load_state(output / f"step-{step}")
        accelerator.print(f"resumed at step {step}")
    model.train()
    for batch in (
        accelerator.skip_first_batches(loader, step * arguments.accumulation) if step < steps else ()
    ):
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
        if not accelerator.sync_gradients:
            continue
        scheduler.step()
        step += 1
        if step % max(1, steps // 10) == 0:
            stats = sps_triton.stats(optimizer)
            figures = "  ".join(f"{name} {stats[name]:.6g}" for name in ("loss", "target", "step_size"))
            accelerator.print(f"step {step:5}/{steps}  {figures}")
        if output:
            leaving = step < steps and requeue.time_is_up()
            if leaving or step % arguments.save_every == 0 or step == steps:
                save(accelerator, output, step)
            if leaving:
                requeue.leave()
    accelerator.end_training()


if __name__ == "__main__":
    main()
