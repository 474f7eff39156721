"""Run the default on the cases that can mislead a rule which reads the loss, and with teachers."""

from dataclasses import replace

from benchmarks.quality import game, hard_cases, ours, teachers
from benchmarks.quality.runs import Case, Runs, parse, relative
from benchmarks.quality.tables import markdown, number, percent
from sps_triton import SPS, SPSIMA

# Seed 0 helped to choose the constants.
SEEDS = (1, 2)
# A GAN's result varies tenfold with its seed, under any optimizer.
GAN_SEEDS = range(1, 25)


def hard_table(runs: Runs) -> str:
    plain = runs.case("plain", hard_cases.PLAIN, SEEDS)
    cases = [(task.about, runs.case(name, task, SEEDS)) for name, task in hard_cases.TASKS.items()]
    cases.append(("a GAN, by its distance to the data", Case("gan", game.final_distance, 2**-9, GAN_SEEDS)))
    pairs = [(about, case, case) for about, case in cases]
    for about, signal in hard_cases.SIGNALS.items():
        pairs.append((about, plain, runs.case(about, hard_cases.PLAIN, SEEDS, signal=signal)))
    rows = []
    for about, theirs, told in pairs:
        swept, own = runs.swept(theirs), runs.ours(told, "default", ours.polyak())
        rows.append([about, number(swept), percent(relative(own, swept))])
    return markdown(["case", "AdamW, swept", "`SPSAdam`"], rows)


def plain_table(runs: Runs) -> str:
    """Teachers and the other directions, on the text of the hard cases."""
    task, split = hard_cases.PLAIN, hard_cases.language(runs.folder).split
    good, weak = (
        teachers.as_target(teachers.trained(recipe, split)) for recipe in (teachers.GOOD, teachers.WEAK)
    )
    short, plain = replace(task, steps=round(0.8 * task.steps)), runs.case("plain", task, SEEDS)
    contenders = {
        "`SPSAdam`, with a good teacher": (
            runs.case("good teacher", task, SEEDS, signal=good),
            ours.polyak(),
        ),
        "the same, in 20% fewer steps": (
            runs.case("good teacher, short", short, SEEDS, signal=good),
            ours.polyak(),
        ),
        "with a teacher that it passes": (runs.case("weak teacher", task, SEEDS, signal=weak), ours.polyak()),
        "`SPSIMA`": (plain, ours.polyak(SPSIMA)),
        "`SPS`": (plain, ours.polyak(SPS)),
    }
    default = runs.ours(plain, "default", ours.polyak())
    rows = [
        [about, percent(relative(runs.ours(case, about, method), default))]
        for about, (case, method) in contenders.items()
    ]
    return markdown(["run", "against `SPSAdam` with a target of zero"], rows)


def main() -> None:
    runs = Runs("hard", parse(__doc__), "drawn", "hard_cases", "game", "teachers")
    print(hard_table(runs), plain_table(runs), sep="\n\n")


if __name__ == "__main__":
    main()
