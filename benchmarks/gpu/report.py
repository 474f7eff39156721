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
from .quality import MULTIPLIERS, OURS, sources
from .training import ADAMW


def outcomes(stage: str, rows: list[Row]) -> Iterator[str]:
    counts = Counter(row["outcome"] for row in rows if "outcome" in row)
    older = OLDER if rows[0]["source"] != fingerprint(PACKAGE, ROOT / "tests") else ""
    cut = "" if rows[-1].get("exit") in (0, 1) else ", and then it was cut short"
    yield f"{stage}, {rows[0]['hardware']}{older}: {', '.join(f'{n} {k}' for k, n in counts.items())}{cut}"
    yield from (f"- failed: {row['test']}" for row in rows if row.get("outcome") == "failed")


def _line(rows: list[Row], current: dict[str, str]) -> list[str]:
    """Of the task and text that were run last, and for each optimizer of one source: this, or its last."""
    last = rows[-1]
    rows = [row for row in rows if (row["task"], row["texts"]) == (last["task"], last["texts"])]
    present = {row["optimizer"]: row["source"] for row in rows if row["source"] == current[row["optimizer"]]}
    shown = {row["optimizer"]: row["source"] for row in rows} | present
    losses: dict[str, dict[float, float]] = defaultdict(dict)
    for row in rows:
        if row["source"] == shown[row["optimizer"]]:
            losses[row["optimizer"]][row["lr"]] = row["validation_loss"]
    adamw, ours = losses[ADAMW], losses[OURS]
    rate = min(adamw, key=adamw.__getitem__, default=math.nan)
    best = adamw.get(rate, math.inf)

    def cell(loss: float) -> str:
        if math.isinf(loss):
            return "diverged"
        return number(loss) if math.isinf(best) else f"{number(loss)} ({percent(loss / best - 1)})"

    swept = f"{rate:g}" + ("" if {rate / 2, rate * 2} <= adamw.keys() else ", sweep unfinished")
    return [
        last["name"] + (OLDER if shown != present else ""),
        last["hardware"],
        *((swept, number(best)) if adamw else ("", "")),
        *(cell(ours[lr]) if lr in ours else "" for lr in sorted(MULTIPLIERS)),
    ]


def table(rows: list[Row]) -> str:
    """Validation losses, and ours against AdamW's best."""
    by_name, current = defaultdict(list), sources()
    for row in rows:
        if "validation_loss" in row:
            by_name[row["name"]].append(row)
    ours = [f"{OURS}, lr {lr:g}" for lr in sorted(MULTIPLIERS)]
    header = ["task", "hardware", "AdamW's best rate", ADAMW, *ours]
    return markdown(header, [_line(each, current) for each in by_name.values()])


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
