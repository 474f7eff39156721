"""Print the stored outcomes of the tests, and the table of quality at size."""

import argparse
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..quality.tables import markdown, number, percent
from ..source import fingerprint
from ..speed.record import OLDER, PACKAGE
from . import RESULTS, ROOT, checks, tasks
from .journal import Row, read
from .quality import HALF, MULTIPLIERS, OUR_MUON, OURS, sources
from .training import ADAMW, MUON


def outcomes(stage: str, rows: list[Row]) -> Iterator[str]:
    counts = Counter(row["outcome"] for row in rows if "outcome" in row)
    older = OLDER if rows[0]["source"] != fingerprint(PACKAGE, ROOT / "tests") else ""
    cut = "" if rows[-1].get("exit") in (0, 1) else ", and then it was cut short"
    yield f"{stage}, {rows[0]['hardware']}{older}: {', '.join(f'{n} {k}' for k, n in counts.items())}{cut}"
    yield from (f"- failed: {row['test']}" for row in rows if row.get("outcome") == "failed")


def _losses(rows: list[Row], current: dict[str, str]) -> tuple[dict[str, dict[float, float]], set[str]]:
    """Of the task and text that were run last, by optimizer and rate, and the optimizers that are outdated.

    Each optimizer's are of one source: this, or its last.
    """
    rows = [row for row in rows if (row["task"], row["texts"]) == (rows[-1]["task"], rows[-1]["texts"])]
    present = {row["optimizer"]: row["source"] for row in rows if row["source"] == current[row["optimizer"]]}
    shown = {row["optimizer"]: row["source"] for row in rows} | present
    losses: dict[str, dict[float, float]] = defaultdict(dict)
    for row in rows:
        if row["source"] == shown[row["optimizer"]]:
            losses[row["optimizer"]][row["lr"]] = row["validation_loss"]
    return losses, shown.keys() - present.keys()


def _swept(losses: dict[float, float]) -> tuple[str, float]:
    """The best rate, and its loss."""
    if not losses:
        return "", math.nan
    rate = min(losses, key=losses.__getitem__)
    return f"{rate:g}" + ("" if {rate / 2, rate * 2} <= losses.keys() else ", sweep unfinished"), losses[rate]


def _cell(loss: float, best: float = math.nan) -> str:
    if not math.isfinite(loss):
        return "diverged" if math.isinf(loss) else ""
    return f"{number(loss)} ({percent(loss / best - 1)})" if math.isfinite(best) else number(loss)


def table(rows: list[Row]) -> str:
    """Validation losses, each against AdamW's best: `SPSAdam`'s, and then those with Muon's direction."""
    by_name, current = defaultdict(list), sources()
    for row in rows:
        if "validation_loss" in row:
            by_name[row["name"]].append(row)
    adam, muon = [], []
    for name in [name for name in by_name if not name.endswith(HALF)]:
        (losses, older), (halved, half_older) = (
            _losses(by_name[each], current) for each in (name, name + HALF)
        )
        (rate, best), (muon_rate, muon_best) = _swept(losses[ADAMW]), _swept(losses[MUON])
        if losses[ADAMW] or losses[OURS]:
            ours = (_cell(losses[OURS].get(lr, math.nan), best) for lr in sorted(MULTIPLIERS))
            adam.append([name + OLDER * bool(older & {ADAMW, OURS}), rate, _cell(best), *ours])
        if losses[MUON] or losses[OUR_MUON]:
            ours = (_cell(each[OUR_MUON].get(1.0, math.nan), best) for each in (losses, halved))
            title = name + OLDER * bool((older | half_older) - {OURS})
            muon.append([title, muon_rate, _cell(muon_best, best), *ours])
    multiples = (f"{OURS}, lr {lr:g}" for lr in sorted(MULTIPLIERS))
    return "\n\n".join(
        [
            ", ".join(sorted({row["hardware"] for row in rows})),
            markdown(["task", "AdamW's best rate", ADAMW, *multiples], adam),
            markdown(["task", "Muon's best rate", MUON, OUR_MUON, OUR_MUON + HALF], muon),
        ]
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.report", description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS, help="the folder of results")
    folder = parser.parse_args(argv).results
    stored = {stage: read(folder / f"{stage}.jsonl") for stage in (*checks.STAGES, *tasks.STAGES)}
    for stage, rows in stored.items():
        if not rows:
            print(f"{stage}: not run")
        elif stage in checks.STAGES:
            print(*outcomes(stage, rows), sep="\n")
        else:
            for name, last in {row["name"]: row for row in rows}.items():
                if "error" in last:
                    print(f"{stage}: {name} failed: {last['error'].splitlines()[-1]}")
    print(f"\n{table([row for stage in tasks.STAGES for row in stored[stage]])}")


if __name__ == "__main__":
    main()
