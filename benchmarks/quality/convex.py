"""Logistic regression with exact targets: the rates beside their bounds, and what the default rule costs."""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_svmlight_file

from benchmarks.quality import data, guarantees, linear, store
from benchmarks.quality.linear import Array, Linear
from benchmarks.quality.tables import markdown
from benchmarks.source import fingerprint
from sps_triton import SPS, SPSIMA, SPSAdam

DATA_SETS = ("a1a", "mushrooms")
L2, SEEDS = 1e-3, 3
HORIZONS = [round(10 ** (i / 4)) for i in range(2, 16)]
METHODS = {
    "SPS": guarantees.sps,
    "SPS-IMA": guarantees.sps_ima,
    "SGD, constant": guarantees.sgd,
    "SGD, 1/√t": guarantees.decaying_sgd,
    "IMA, constant": guarantees.ima,
}
# The published rule's steps for each batch size; None is the whole data set.
BUDGETS = {1: 1000, 16: 400, None: 50}
PATIENCE = 4


def logistic(path: Path) -> Linear:
    features, labels = load_svmlight_file(data.existing(path))
    return Linear("logistic", features.toarray(), (labels == labels.max()).astype(float), L2)


def settled_excess(
    problem: Linear, make: Callable[..., Any], batch: int | None, steps: int, every: int
) -> Array:
    """The last iterate's excess loss at each `every` steps: the mean over seeds and the last five checks."""
    runs = [
        [problem.excess(x) for x, _ in islice(problem.iterates(make, seed, batch), every - 1, steps, every)]
        for seed in range(SEEDS if batch else 1)
    ]
    curve = np.mean(runs, axis=0)
    return np.array([curve[max(0, i - 4) : i + 1].mean() for i in range(len(curve))])


def steps_ratio(problem: Linear, rule: Callable[..., Any], batch: int | None) -> float | None:
    """The default's steps over the published rule's, to reach the published rule's final excess loss."""
    steps = BUDGETS[batch]
    published = settled_excess(problem, partial(rule, safeguard=False), batch, steps, steps // 25)
    default = settled_excess(problem, rule, batch, PATIENCE * steps, steps // 25)
    first, reached = (np.flatnonzero(curve <= published[-1]) for curve in (published, default))
    return float((reached[0] + 1) / (first[0] + 1)) if len(reached) else None


def plot_rates(problems: dict[str, Linear], results: store.Store, path: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, (name, problem) in zip(figure.subplots(1, len(problems)), problems.items(), strict=True):
        for label, method in METHODS.items():
            guarantee = method(problem)
            excess = results.get(f"{name} | {label}", partial(guarantee.excess, problem, HORIZONS, SEEDS))
            (line,) = axes.loglog(HORIZONS, excess, label=f"{label} ({guarantee.at} iterate)")
            if guarantee.bound:
                axes.loglog(HORIZONS, list(map(guarantee.bound, HORIZONS)), ":", color=line.get_color())
        axes.set(xlabel="step", ylabel="excess loss", title=f"{name}: measured, and bounds (dotted)")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize="small")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality.convex", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with a1a.libsvm and mushrooms.libsvm")
    store.add_arguments(parser)
    given = parser.parse_args()
    source = fingerprint(__file__, linear.__file__, guarantees.__file__, *store.RULE)
    results = store.Store(given.results / "convex.json", source, given.seconds)
    problems = {name: logistic(given.data / f"{name}.libsvm") for name in DATA_SETS}
    plot_rates(problems, results, given.results / "convex.png")

    rules, rows = (SPS, SPSIMA, SPSAdam), []
    for name, problem in problems.items():
        for batch in BUDGETS:
            case = f"{name}, batch {batch}" if batch else f"{name}, full batch"
            ratios = [
                results.get(f"{case} | {r.__name__}", partial(steps_ratio, problem, r, batch)) for r in rules
            ]
            rows.append([case, *("not reached" if ratio is None else f"{ratio:.1f}×" for ratio in ratios)])
    print(markdown(["problem", *(f"`{rule.__name__}`" for rule in rules)], rows))


if __name__ == "__main__":
    main()
