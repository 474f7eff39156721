"""Run the defaults on byte GPTs of growing width, beside swept AdamW and swept Muon."""

from benchmarks.quality import baselines, ours
from benchmarks.quality.rungs import rungs
from benchmarks.quality.runs import Case, Runs, parse, relative
from benchmarks.quality.tables import markdown, number, percent

HEADER = ["layers × width", "steps × tokens", "AdamW, swept", "`SPSAdam`"]
MUON_HEADER = ["Muon, swept", "`SPSMuon`", "in half the steps", "their time over AdamW's"]
# On the others, a sweep of Muon takes a CPU too long.
MUON_RUNGS = 4


def with_muon(runs: Runs, case: Case, half: Case) -> list[str]:
    losses = [
        runs.swept_muon(case),
        *(runs.ours(each, "SPSMuon", ours.MUON, "muon") for each in (case, half)),
    ]
    gaps = [percent(relative(loss, runs.swept(case))) for loss in losses]
    # The sweep's own run may be from another day, when the machine had another speed.
    runs.ours(case, "AdamW, again", baselines.adamw(runs.best_rate(case)), "muon")
    return [*gaps, f"{runs.seconds[half.name, 'SPSMuon'] / runs.seconds[case.name, 'AdamW, again']:.2f}"]


def main() -> None:
    runs = Runs("ladder", parse(__doc__), "rungs")
    print(markdown(HEADER + MUON_HEADER, []))
    for place, (names, case, half) in enumerate(rungs(runs)):
        swept, own = runs.swept(case), runs.ours(case, "default", ours.polyak())
        muon = with_muon(runs, case, half) if place < MUON_RUNGS else [""] * len(MUON_HEADER)
        print(f"| {' | '.join([*names, number(swept), percent(relative(own, swept)), *muon])} |", flush=True)


if __name__ == "__main__":
    main()
