"""Run the default on byte GPTs of growing width, at a small batch and a large one, beside swept AdamW."""

from functools import cache, partial
from pathlib import Path

import torch

from benchmarks.quality import data, models, ours
from benchmarks.quality.runs import Runs, parse, relative
from benchmarks.quality.tables import markdown, number, percent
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


def main() -> None:
    runs = Runs("ladder", parse(__doc__), "ladder")
    print(markdown(["layers × width", "steps × tokens", "best rate", "AdamW, swept", "`SPSAdam`"], []))
    for layers, width, tokens, steps, power in RUNGS:
        model, length = f"{layers} × {width}", f"{steps} × {tokens:,}"
        task = Task(model, partial(_problem, layers, width), steps, tokens // CONTEXT, 2.0**power)
        case = runs.case(f"{model}, {length}", task)
        swept, own = runs.swept(case), runs.ours(case, "default", ours.polyak())
        row = [model, length, f"{runs.best_rate(case):.0e}", number(swept), percent(relative(own, swept))]
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
