"""Print the stored figures as Markdown tables, and plot the speed-ups."""

import argparse
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .contenders import BASELINE
from .record import RESULTS, title

Row = dict[str, Any]


def _distinct(rows: Iterable[Row], *keys: str) -> list[tuple[Any, ...]]:
    return list(dict.fromkeys(tuple(row[key] for key in keys) for row in rows))


def table(rows: list[Row], keys: tuple[str, ...], cell: Callable[[Row], str]) -> str:
    """A line for each value of `keys`, and a column for each optimizer."""
    names = [name for (name,) in _distinct(rows, "optimizer")]
    lines = [[*keys, *names], ["---"] * len(keys) + ["---:"] * len(names)]
    for case in _distinct(rows, *keys):
        cells = {row["optimizer"]: cell(row) for row in rows if tuple(row[key] for key in keys) == case}
        lines.append([*case, *(cells.get(name, "") for name in names)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _time(row: Row) -> str:
    return f"{row['ms']:.3g} ms" if row["optimizer"] == BASELINE else f"{row['speedup']:.2f}×"


def plot(results: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(9, 3 * len(results)), layout="constrained")
    for axes, result in zip(figure.subplots(len(results), squeeze=False)[:, 0], results, strict=True):
        rows = [row for row in result["rows"] if row["dtype"] == "float32" and row["optimizer"] != BASELINE]
        workloads, names = _distinct(rows, "workload"), _distinct(rows, "optimizer")
        width = 0.85 / len(names)
        for i, (name,) in enumerate(names):
            own = [row for row in rows if row["optimizer"] == name]
            places = [workloads.index((row["workload"],)) + (i + 0.5) * width - 0.425 for row in own]
            axes.bar(places, [row["speedup"] for row in own], width, label=name)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xticks(range(len(workloads)), [name for (name,) in workloads])
        axes.set(title=f"{title(result)}, fp32 weights", ylabel="speed-up over fused\nAdamW with clipping")
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize="small")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.report", description=__doc__)
    parser.add_argument(
        "--results", type=Path, default=RESULTS, help="the folder of results, and for the plot"
    )
    folder = parser.parse_args().results
    steps, peers, hosts, muon = (
        [json.loads(path.read_text()) for path in sorted(folder.glob(f"{kind}-*.json"), reverse=True)]
        for kind in ("steps", "peers", "hosts", "muon")
    )
    for result in steps:
        keys, counted = ("dtype", "workload"), [row for row in result["rows"] if "share_of_copy" in row]
        print(f"\n{title(result)}: speed-up\n\n{table(result['rows'], keys, _time)}")
        shares = table(counted, keys, lambda row: f"{row['share_of_copy']:.0%}")
        print(f"\nShare of a copy's {result['copy_gb_per_s']:.0f} GB/s\n\n{shares}")
        if timed := [row for row in result["rows"] if "host_ms" in row]:
            host = table(timed, keys, lambda row: f"{row['host_ms']:.2f}")
            print(f"\nMilliseconds of the host's time\n\n{host}")
    for result in peers:
        cells = table(
            result["rows"], ("workload",), lambda r: f"{_time(r)}, {r['state_bytes_per_weight']:.2f} B"
        )
        print(f"\n{title(result)}: peers, with their state for each weight\n\n{cells}")
    for result in hosts:
        print(f"\n{title(result)}: hosts\n\n{table(result['rows'], ('interface', 'model'), _time)}")
        if firsts := [row for row in result["rows"] if "first_ms" in row]:
            first = table(firsts, ("interface",), lambda row: f"{row['first_ms'] / 1e3:.1f} s")
            print(f"\nThe first step\n\n{first}")
    for result in muon:
        print(f"\n{title(result)}: SPSMuon, and its speed-up over torch's Muon with AdamW\n")
        for row in result["rows"]:
            print(f"| {row['model']} | {row['ms']:.3g} ms | {row['torch_ms'] / row['ms']:.2f}× |")
    if plotted := [result for result in steps if any(row["dtype"] == "float32" for row in result["rows"])]:
        plot(plotted, folder / "speed.png")


if __name__ == "__main__":
    main()
