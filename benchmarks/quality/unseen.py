"""Judge the default on drawn tasks that chose none of its constants, beside swept AdamW and its peers."""

from dataclasses import replace
from pathlib import Path
from statistics import median

import torch
from matplotlib.figure import Figure

from benchmarks.quality import baselines, drawn, ours
from benchmarks.quality.runs import Case, Runs, parse, relative
from benchmarks.quality.tables import markdown, percent
from benchmarks.quality.training import Task

# Seeds below 1,000 are for choosing constants. After any change to the rule, move these on to new ones.
SEEDS = range(1080, 1120)
# A small network's loss can move by a factor of two with its first weights and the order of its data.
REPEATS = 3
# The weight decays of ScheduleFree+, of which each task gets the better.
DECAYS = (5.0, 50.0)


def repeated(runs: Runs, name: str, task: Task, seed: int) -> Case:
    return runs.case(name, task, [seed + 10_000 * repeat for repeat in range(REPEATS)])


def against_adamw(runs: Runs, case: Case) -> dict[str, float]:
    """Each contender's validation loss, relative to that of AdamW's best rate."""
    rate = runs.best_rate(case)
    peers = {
        "AdamW at half its best rate": runs.adamw(case, rate / 2),
        "AdamW at twice its best rate": runs.adamw(case, rate * 2),
        "Prodigy": runs.peer(case, "Prodigy", baselines.PRODIGY),
        "ScheduleFree+": min(
            runs.peer(case, f"ScheduleFree+ {decay:g}", baselines.schedule_free_plus(decay))
            for decay in DECAYS
        ),
    }
    own = {
        f"SPSAdam{f', lr={lr:g}' * (lr != 1)}": runs.ours(case, f"lr {lr:g}", ours.polyak(lr=lr))
        for lr in (1.0, 0.5, 2.0)
    }
    own["SPSAdam, 8-bit state"] = runs.ours(case, "default", ours.polyak(state_dtype=torch.int8), "int8")
    own["SPSMuon"] = runs.ours(case, "default", ours.MUON, "muon")
    return {name: relative(loss, runs.swept(case)) for name, loss in (own | peers).items()}


def muon_against(runs: Runs, seed: int, task: Task) -> dict[str, float]:
    case = repeated(runs, str(seed), task, seed)
    half = repeated(runs, f"{seed}, half", replace(task, steps=task.steps // 2), seed)
    whole, halved = (runs.ours(each, "default", ours.MUON, "muon") for each in (case, half))
    return {
        "SPSMuon, against swept Muon": relative(whole, runs.swept_muon(case)),
        "SPSMuon in half the steps, against swept AdamW": relative(halved, runs.swept(case)),
    }


def summary(gaps: list[float]) -> list[str]:
    within = [f"{sum(gap <= limit for gap in gaps)} of {len(gaps)}" for limit in (0.01, 0.05)]
    return [percent(median(gaps)), *within, percent(max(gaps))]


def plot(columns: dict[str, list[float]], path: Path) -> None:
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, gaps in columns.items():
        if ", " not in name:
            style = {"color": "tab:red", "linewidth": 2.5} if name == "SPSAdam" else {"linewidth": 1}
            axes.ecdf([100 * min(gap, 1) for gap in gaps], label=name, **style)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set(xlim=(-15, 25), xlabel="validation loss over that of AdamW's best rate, %")
    axes.set(ylabel="share of the tasks at or below")
    axes.legend(frameon=False, fontsize="small", loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    given = parse(__doc__)
    runs, draws = Runs("unseen", given, "drawn"), {seed: drawn.draw(seed) for seed in SEEDS}
    rows = {s: against_adamw(runs, repeated(runs, str(s), d.task(), s)) for s, d in draws.items()}
    columns = {name: [row[name] for row in rows.values()] for name in rows[SEEDS[0]]}
    header = ["median", "within 1%", "within 5%", "worst"]
    print(markdown(["optimizer", *header], [[name, *summary(gaps)] for name, gaps in columns.items()]))

    kinds: dict[str, list[int]] = {}
    for seed, d in draws.items():
        family = "other networks" if d.network.family in ("MLP", "convnet", "denoiser") else "transformers"
        kinds.setdefault(f"{family}, {'from scratch' if d.start == 'scratch' else 'fine-tuned'}", []).append(
            seed
        )
    for name in ("SPSAdam", "SPSMuon"):
        lines = [[kind, *summary([rows[seed][name] for seed in kinds[kind]])] for kind in sorted(kinds)]
        print("\n" + markdown([f"`{name}` on", *header], lines))
        for seed in sorted(SEEDS, key=lambda seed: rows[seed][name])[:-4:-1]:
            print(percent(rows[seed][name]), f"seed {seed}:", draws[seed])

    pairs = {
        "8-bit state, against fp32": [
            relative(1 + r["SPSAdam, 8-bit state"], 1 + r["SPSAdam"]) for r in rows.values()
        ]
    }
    for seed in kinds["transformers, from scratch"]:
        for name, gap in muon_against(runs, seed, draws[seed].task()).items():
            pairs.setdefault(name, []).append(gap)
    print("\n" + markdown(["comparison", *header], [[name, *summary(gaps)] for name, gaps in pairs.items()]))
    plot(columns, given.results / "unseen.png")


if __name__ == "__main__":
    main()
