"""Run the defaults on byte GPTs of growing width, beside swept AdamW and swept Muon."""

from benchmarks.quality import ours
from benchmarks.quality.rungs import rungs
from benchmarks.quality.runs import Runs, label_of, parse, relative
from benchmarks.quality.tables import markdown, number, percent

HEADER = ["layers × width", "steps × tokens", "AdamW, swept", "`SPSAdam`", "Muon, swept", "`SPSMuon`"]


def main() -> None:
    runs = Runs("ladder", parse(__doc__), "rungs")
    print(markdown([*HEADER, "in half the steps", "their time over AdamW's"], []))
    for names, case, half in rungs(runs):
        swept = runs.swept(case)
        losses = [runs.ours(case, "default", ours.polyak()), runs.swept_muon(case)]
        losses += [runs.ours(each, "SPSMuon", ours.MUON, "muon") for each in (case, half)]
        time = (
            runs.seconds[half.name, "SPSMuon"]
            / runs.seconds[case.name, label_of("AdamW", runs.best_rate(case))]
        )
        row = [*names, number(swept), *(percent(relative(loss, swept)) for loss in losses), f"{time:.2f}"]
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
