"""Byte GPTs of growing width, at a small batch and a large one."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch

from benchmarks.quality import data, models
from benchmarks.quality.runs import Case, Runs
from benchmarks.quality.training import Problem, Task

CONTEXT = 64
# Layers, width, tokens in a batch, steps, and the power of two at which AdamW's sweep starts. Cheapest first.
RUNGS = [
    (2, 64, 1024, 300, -7),
    (2, 256, 1024, 300, -9),
    (2, 64, 16384, 200, -6),
    (2, 512, 1024, 300, -10),
    (1, 256, 16384, 200, -8),
    (1, 512, 16384, 150, -9),
    (12, 768, 256, 150, -12),
]


@cache
def _text(folder: Path) -> data.Split:
    text = "".join(
        data.read_text(folder / name) for name in (data.SHAKESPEARE, data.WIKITEXT, "wikitext2-valid.txt")
    )
    return data.text_split(torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).long(), CONTEXT)


def _problem(layers: int, width: int, folder: Path) -> Problem:
    return Problem(models.GPT(256, CONTEXT, width, layers), _text(folder), models.next_token_loss)


def rungs(runs: Runs) -> Iterator[tuple[list[str], Case, Case]]:
    """Each one's name and length, its case, and the same for half as many steps."""
    for layers, width, tokens, steps, power in RUNGS:
        model, length = f"{layers} × {width}", f"{steps} × {tokens:,}"
        task = Task(model, partial(_problem, layers, width), steps, tokens // CONTEXT, 2.0**power)
        half = replace(task, steps=steps // 2)
        yield (
            [model, length],
            runs.case(f"{model}, {length}", task),
            runs.case(f"{model}, {length}, half", half),
        )
