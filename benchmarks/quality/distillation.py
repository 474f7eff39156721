"""Train a student on a text with a teacher's loss as its target, beside swept SGD and Adam, and plot it."""

import argparse
import math
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from torch import nn

from benchmarks.quality import baselines, data, ours, store, teachers
from benchmarks.quality.sweep import best_rate
from benchmarks.quality.tables import markdown
from benchmarks.quality.teachers import Recipe
from benchmarks.quality.training import (
    Method,
    Schedule,
    Signal,
    constant,
    cosine,
    train,
    zero_target,
)
from benchmarks.source import fingerprint
from sps_triton import SPSIMA, SPSAdam

Curves = dict[str, Any]
POINTS = 20


@dataclass(frozen=True)
class Size:
    device: str
    context: int
    student: Recipe
    """Its steps are a limit: it stops after one epoch."""
    teacher: Recipe


SIZES = {
    "cpu": Size("cpu", 32, Recipe(width=32, layers=2, batch=8, steps=1000), teachers.GOOD),
    "gpu": Size(
        "cuda",
        512,
        Recipe(width=768, layers=2, batch=8, steps=100_000),
        Recipe(width=384, layers=6, batch=8, steps=2000),
    ),
}
SCHEDULES = {"constant": constant, "cosine": cosine}


def text_and_teacher(path: Path, size: Size, name: str | None) -> tuple[data.Split, int, nn.Module]:
    """The text in the teacher's tokens, their number, and the teacher. Without a name they are bytes."""
    text = data.read_text(path)
    if name is None:
        split = data.text_split(data.character_ids(text).to(size.device), size.context)
        return split, data.vocabulary(split), teachers.trained(size.teacher, split)
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids, device=size.device)
    teacher = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(size.device).eval()
    return data.text_split(ids, size.context), teacher.config.vocab_size, teacher


class Experiment:
    def __init__(self, path: Path, size: Size, teacher: str | None, results: store.Store) -> None:
        self.split, self.vocabulary, self.teacher = text_and_teacher(path, size, teacher)
        epoch = len(self.split[0][0]) // size.student.batch
        self.student = replace(size.student, steps=min(size.student.steps, epoch))
        self.results = results

    def teacher_loss(self) -> float:
        problem = self.student.problem(self.split, self.vocabulary, seed=0)
        return self.results.get("teacher", replace(problem, model=self.teacher).validate)

    def _train(self, method: Method, signal: Signal, schedule: Schedule) -> Curves:
        problem, steps = self.student.problem(self.split, self.vocabulary, seed=0), self.student.steps
        ends = {math.ceil(steps * (i + 1) / POINTS) for i in range(POINTS)}
        curves: Curves = {"step": [], "training": [], "validation": [], "final": math.inf}
        losses, task = [], replace(self.student.task(problem), schedule=schedule)
        for step, loss in enumerate(train(problem, method, task, 0, signal), 1):
            losses.append(loss)
            if step in ends:
                curves["step"].append(step)
                curves["training"].append(round(mean(losses), 4))
                curves["validation"].append(round(problem.validate(), 4))
                losses.clear()
        if steps in curves["step"] and math.isfinite(curves["validation"][-1]):
            curves["final"] = curves["validation"][-1]
        return curves

    def run(
        self, label: str, method: Method, signal: Signal = zero_target, schedule: Schedule = constant
    ) -> Curves:
        return self.results.get(label, lambda: self._train(method, signal, schedule))

    def swept(self, optimizer: str, schedule: str) -> tuple[str, Curves]:
        make, start = (baselines.sgd, 2.0**-2) if optimizer == "SGD" else (baselines.adamw, 2.0**-8)

        def label(rate: float) -> str:
            return f"{optimizer}, {schedule}, lr 2^{round(math.log2(rate))}"

        def run(rate: float) -> Curves:
            return self.run(label(rate), make(rate), schedule=SCHEDULES[schedule])

        best = best_rate(lambda rate: run(rate)["final"], start)
        return label(best), run(best)

    def all(self) -> dict[str, Curves]:
        taught = teachers.as_target(self.teacher)
        polyak = {
            "SPS-IMA, published, teacher": (ours.PUBLISHED_IMA, taught),
            "SPS-Adam, published, teacher": (ours.PUBLISHED_ADAM, taught),
            "SPS-IMA, default, teacher": (ours.polyak(SPSIMA), taught),
            "SPS-Adam, default, teacher": (ours.polyak(SPSAdam), taught),
            "SPS-Adam, default, zero target": (ours.polyak(SPSAdam), zero_target),
        }
        swept = dict(
            self.swept(optimizer, schedule) for optimizer in ("SGD", "Adam") for schedule in SCHEDULES
        )
        return swept | {label: self.run(label, *how) for label, how in polyak.items()}


def plot(runs: dict[str, Curves], teacher_loss: float, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.8), layout="constrained")
    start = min(curves["training"][0] for curves in runs.values() if curves["step"])
    lowest = min(teacher_loss, *(curves["final"] for curves in runs.values()))
    for axes, kind in zip(figure.subplots(1, 2, sharey=True), ("training", "validation"), strict=True):
        for label, curves in runs.items():
            style = "-" if "default" in label else "--" if "published" in label else ":"
            axes.plot(curves["step"], curves[kind], style, label=label)
        axes.axhline(teacher_loss, color="black", linewidth=0.8, label="the teacher's validation loss")
        axes.set(xlabel="step", title=f"{title}: {kind} loss", ylim=(lowest - 0.1, start + 0.3))
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize="small")
    figure.savefig(path, dpi=100)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality.distillation", description=__doc__)
    parser.add_argument("text", type=Path, help="any UTF-8 text file")
    parser.add_argument("--size", choices=SIZES, default="cpu", help="gpu is the paper's")
    parser.add_argument("--teacher", help="a causal model's name or folder; by default one is trained first")
    store.add_arguments(parser)
    given = parser.parse_args(arguments)
    size = SIZES[given.size]
    if size.device == "cuda" and not torch.cuda.is_available():
        parser.error("--size gpu needs a CUDA device: use --size cpu.")
    torch.backends.cuda.matmul.allow_tf32 = True

    name = "-".join(
        filter(None, ["distillation", given.text.stem, given.size, Path(given.teacher or "").name])
    )
    source = fingerprint(__file__, teachers.__file__, *store.RUNS, *store.RULE)
    results = store.Store(given.results / f"{name}.json", source, given.seconds)
    experiment = Experiment(given.text, size, given.teacher, results)
    runs, teacher_loss = experiment.all(), experiment.teacher_loss()
    rows = [[label, f"{curves['final']:.3f}"] for label, curves in runs.items()]
    print(markdown(["method", "validation loss"], [*rows, ["the teacher", f"{teacher_loss:.3f}"]]))
    plot(runs, teacher_loss, given.text.stem, given.results / f"{name}.png")


if __name__ == "__main__":
    main()
