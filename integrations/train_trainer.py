"""Trains a small GPT with the stock Trainer, with a teacher's loss as its target and no learning rate.

    python tokenize_text.py book.txt data/book
    python train_trainer.py --data data/book --output_dir runs/live

    sps-triton score distilbert/distilgpt2 data/book data/scored
    python train_trainer.py --data data/scored --column teacher_loss --output_dir runs/stored

It takes every flag of TrainingArguments, such as --deepspeed trainer/deepspeed.json.
"""

from dataclasses import dataclass, field

from datasets import load_from_disk
from student import new_student
from transformers import HfArgumentParser, Trainer, TrainingArguments, set_seed

from sps_triton import Column, SPSAdam, Teacher


@dataclass
class Task:
    data: str = field(metadata={"help": "a folder from tokenize_text.py or sps-triton score"})
    teacher: str = field(default="distilbert/distilgpt2", metadata={"help": "a Hub name or a folder"})
    column: str | None = field(default=None, metadata={"help": "read the teacher's losses from this column"})


def main() -> None:
    task, args = HfArgumentParser(
        [Task, TrainingArguments], description=__doc__
    ).parse_args_into_dataclasses()
    set_seed(args.seed)
    data = load_from_disk(task.data)
    model, tokenizer = new_student(task.teacher, context=len(data["train"][0]["input_ids"]))

    target = Column(task.column) if task.column else Teacher(task.teacher)
    trainer = Trainer(
        model,
        args,
        train_dataset=data["train"],
        eval_dataset=data["validation"],
        processing_class=tokenizer,
        optimizers=(SPSAdam(model.parameters(), target=target), None),
    )
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()
    trainer.save_metrics("eval", trainer.evaluate())
    trainer.save_state()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
