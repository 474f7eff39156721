"""Scores blocks of a data set, with one copy of the teacher on each device."""

import inspect
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
import torch

from ..source import Batch
from ..teachers.teacher import Teacher
from ..vocabulary import Tokenizer, Vocabulary, transformers_model
from . import examples
from .column import WIDTH, records
from .parts import Block, Parts

if TYPE_CHECKING:
    from datasets import Dataset


def copies(teacher: Teacher, devices: Sequence[str | torch.device] | None) -> Iterator[Teacher]:
    """One loaded teacher on each device: by default on every GPU, unless this one has its place."""
    gpus = [torch.device("cuda", i) for i in range(torch.cuda.device_count())]
    chosen = [torch.device(device) for device in devices or gpus or ["cpu"]]
    for device in chosen:
        if device.type == "cuda" and (device.index or 0) >= len(gpus):
            raise ValueError(f"There is no device {device}: this process sees {len(gpus)} GPUs.")
    stays = devices is None and teacher.has_place
    for copy in [teacher] if stays else (teacher.on(device, share=i == 0) for i, device in enumerate(chosen)):
        _ = copy.model
        yield copy


def check(teacher: Teacher, splits: Sequence["Dataset"], tokenizer: Tokenizer | None) -> None:
    """Without an example's image, say, or on other tokens, the teacher would answer another question."""
    model = transformers_model(teacher.model) or teacher.model
    columns = {name for split in splits for name in split.column_names} - set(examples.COLUMNS)
    if unread := sorted(columns & inspect.signature(model.forward).parameters.keys()):
        raise ValueError(
            f"{teacher!r} takes the data set's {', '.join(unread)}, and scoring gives it only tokens: train "
            "with a live Teacher, or remove what the student does not get either."
        )
    if tokenizer is not None:
        teacher.vocabulary.require_same(Vocabulary.of_tokenizer(tokenizer), repr(teacher))


def run(
    teachers: Sequence[Teacher],
    splits: Sequence["Dataset"],
    blocks: Sequence[Block],
    tokens: int,
    scored: Parts | dict[Block, np.ndarray],
) -> None:
    """Put the records of each of `blocks` into `scored`."""
    from tqdm.auto import tqdm

    plain = [
        s.with_format(None).select_columns([c for c in s.column_names if c in examples.COLUMNS])
        for s in splits
    ]
    idle: queue.SimpleQueue[Teacher] = queue.SimpleQueue()
    for teacher in teachers:
        idle.put(teacher)

    def work(block: Block) -> int:
        rows, teacher = list(plain[block.split].select(range(block.start, block.stop))), idle.get()
        try:
            scored[block] = score_rows(teacher, rows, tokens)
        finally:
            idle.put(teacher)
        return len(rows)

    # Threads suffice: each spends its time waiting for its own device. An error cancels the other blocks.
    bar = tqdm(total=sum(block.stop - block.start for block in blocks), desc="Scoring", unit=" examples")
    with bar, ThreadPoolExecutor(len(teachers)) as pool:
        for count in pool.map(work, blocks):
            bar.update(count)


def score_rows(teacher: Teacher, rows: Sequence[Batch], tokens: int) -> np.ndarray:
    result = torch.empty(len(rows), WIDTH, dtype=torch.float32)
    for places, batch in examples.batches(rows, tokens, bool(teacher.vocabulary.causal)):
        losses = teacher.example_losses(batch).cpu()
        if not losses.isfinite().all():
            raise ValueError(f"{teacher!r} gave a loss that is not finite: score in bfloat16 or float32.")
        result[places] = records(losses, batch, teacher.vocabulary)
    return result.numpy()
