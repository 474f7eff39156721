"""`sps-triton score`."""

import argparse
import re
from importlib.util import find_spec
from pathlib import Path

import torch

from ..teachers.teacher import Teacher
from . import files, text
from .column import DEFAULT_NAME
from .job import BATCH_TOKENS, score


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "score",
        help="add a teacher's losses to a data set",
        description="Add the column of teacher losses that Column reads. Run it again to resume.",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("teacher", help="a Hub name or a folder")
    add("input", type=Path, help="a JSONL, Parquet, CSV or text file, or a folder that save_to_disk wrote")
    add("output", type=Path, help="a new folder for the data set with the column")
    add("--column", default=DEFAULT_NAME, help="the column's name (default: %(default)s)")
    add(
        "--text-column",
        default=text.DEFAULT_COLUMN,
        help="tokenised if there are no input_ids (default: text)",
    )
    add("--max-length", type=int, help="cut each text after this many tokens")
    add("--tokenizer", help="the student's, to check the teacher's against (default: the teacher's)")
    add("--dtype", choices=["bfloat16", "float16", "float32"], help="default: as the teacher was saved")
    add("--batch-tokens", type=int, default=BATCH_TOKENS, help="tokens in a batch (default: %(default)s)")
    add("--shard", type=_shard, default=(0, 1), metavar="I/N", help="do share I of N, counted from 0")
    where = parser.add_mutually_exclusive_group().add_argument
    where("--devices", type=_devices, help="such as cuda:0,cuda:1; each gets a copy (default: all GPUs)")
    where("--split-model", action="store_true", help="spread one copy of the teacher over all GPUs")


def _shard(given: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)/(\d+)", given)):
        raise argparse.ArgumentTypeError(f"{given!r} is not of the form I/N, such as 0/8")
    return int(match[1]), int(match[2])


def _devices(given: str) -> list[torch.device]:
    try:
        return [torch.device(f"cuda:{name}" if name.isdigit() else name) for name in given.split(",")]
    except RuntimeError as error:
        raise argparse.ArgumentTypeError(f"{given!r} is not a list such as cuda:0,cuda:1") from error


def run(arguments: argparse.Namespace) -> int:
    if missing := [name for name in ("datasets", "transformers", "accelerate") if not find_spec(name)]:
        raise ModuleNotFoundError(f"It needs more packages: pip install {' '.join(missing)}")
    import transformers

    dataset = files.load(arguments.input, arguments.text_column)
    if tokenizer := arguments.tokenizer:
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=False)
    options = {"device_map": "auto"} if arguments.split_model else {}
    scored = score(
        dataset,
        Teacher(arguments.teacher, dtype=arguments.dtype and getattr(torch, arguments.dtype), **options),
        arguments.output,
        column=arguments.column,
        batch_tokens=arguments.batch_tokens,
        devices=arguments.devices,
        shard=arguments.shard,
        tokenizer=tokenizer,
        text_column=arguments.text_column,
        max_length=arguments.max_length,
    )
    if scored is None:
        print(f"This shard is done. The last one to finish writes {arguments.output}.")
    else:
        print(f"{arguments.output} is ready: train on it with target=Column({arguments.column!r}).")
    return 0
