"""Train each task of a stage with our default and with swept AdamW, several runs at once on the card."""

import argparse
import bz2
import hashlib
import sys
import tempfile
import traceback
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, as_completed
from dataclasses import asdict, replace
from multiprocessing import get_context
from pathlib import Path

import torch

from ..quality import models, muon, store
from ..quality.sweep import best_rate
from ..source import fingerprint
from ..speed.record import provenance
from . import PACK, RESULTS, training
from .journal import Journal, Row
from .tasks import MUON_STAGES, STAGES, Task
from .training import ADAMW, MUON, Run

OURS, OUR_MUON = "SPSAdam", "SPSMuon"
HALF = ", in half the steps"
MULTIPLIERS = (1.0, 2.0, 0.5)
# One run's Python leaves the card idle for up to half of a step. More runs at once would only add to what
# a cut loses.
WORKERS = 2


def sources() -> dict[str, str]:
    """The source that decides each optimizer's runs."""
    run = [module.__file__ for module in (training, models, muon)]
    kinds = {ADAMW: "peers", MUON: "peers", OURS: "ours", OUR_MUON: "muon"}
    return {name: fingerprint(*run, *store.ARITHMETIC[kind]) for name, kind in kinds.items()}


class Runs:
    """Makes the runs that the journal does not hold for this source and this text."""

    def __init__(self, journal: Journal, pool: Executor, folder: Path, device: torch.device) -> None:
        self.journal, self.pool, self.folder, self.device = journal, pool, folder, device
        self.machine, self.sources = provenance(device), sources()
        texts = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.iterdir())))
        self.texts = texts.hexdigest()[:12]
        self.trained: Task | None = None

    def _key(self, run: Run) -> Row:
        return {**asdict(run), "source": self.sources[run.optimizer], "texts": self.texts}

    def _stored(self, run: Run) -> Row | None:
        key = self._key(run).items()
        return next((row for row in self.journal.rows if key <= row.items()), None)

    def make(self, name: str, runs: Sequence[Run]) -> None:
        """Store each as it ends. One that fails raises its error once the others are stored."""
        runs = [run for run in runs if not self._stored(run)]
        if runs and (base := runs[0].task.base) and base != self.trained:
            # Its weights are too large to keep among the results.
            run = Run(base, ADAMW, base.rate)
            self.pool.submit(training.train, run, self.folder, self.device, keep=True).result()
            self.trained = base
        futures = {self.pool.submit(training.train, run, self.folder, self.device): run for run in runs}
        for future in as_completed(futures):
            if not future.exception():
                run, result = futures[future], future.result()
                self.journal.add({"name": name, **self.machine, **self._key(run), **result})
                print(f"{name}, {run.optimizer} at {run.lr:g}: {result['validation_loss']:.4f}", end=" ")
                print(f"in {result['seconds']:.0f} s")
        for future in futures:
            future.result()

    def _sweep(self, name: str, peer: Run, beside: Sequence[Run]) -> None:
        def loss_at(rate: float) -> float:
            self.make(name, [run := replace(peer, lr=rate)])
            return self._stored(run)["validation_loss"]

        self.make(
            name, [*beside[:1], *(replace(peer, lr=factor * peer.lr) for factor in MULTIPLIERS), *beside[1:]]
        )
        best_rate(loss_at, peer.lr)

    def compare(self, name: str, task: Task) -> None:
        self._sweep(name, Run(task, ADAMW, task.rate), [Run(task, OURS, lr) for lr in MULTIPLIERS])

    def compare_muon(self, name: str, task: Task) -> None:
        if not task.base:
            self.make(name + HALF, [Run(replace(task, steps=task.steps // 2), OUR_MUON, 1.0)])
        self._sweep(name, Run(task, MUON, task.rate * (2 if task.base else 8)), [Run(task, OUR_MUON, 1.0)])


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.quality", description=__doc__)
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("--out", type=Path, required=True, help="the folder for the results")
    parser.add_argument("--toy", action="store_true", help="tiny models, on the CPU")
    options = parser.parse_args(argv)
    if not (texts := list(PACK.glob("*.bz2"))):
        parser.error(f"there is no text in {PACK}: run `make gpu-pack DATA=folder`, and bring what it writes")
    journal = Journal(options.out / f"{options.stage}.jsonl", None if options.toy else RESULTS)
    failed = False
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1 if options.toy else WORKERS, get_context("spawn")) as pool,
    ):
        for text in texts:
            Path(folder, text.stem).write_bytes(bz2.decompress(text.read_bytes()))
        runs = Runs(journal, pool, Path(folder), torch.device("cpu" if options.toy else "cuda"))
        compare = runs.compare_muon if options.stage in MUON_STAGES else runs.compare
        for name, task in STAGES[options.stage].items():
            try:
                compare(name, task.toy() if options.toy else task)
            except Exception:  # time on a card is scarce, so the other tasks go on
                traceback.print_exc()
                journal.add({"name": name, **runs.machine, "error": traceback.format_exc()})
                failed = True
    return failed


if __name__ == "__main__":
    sys.exit(main())
