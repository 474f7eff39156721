"""Run tests, and store each outcome as it comes, with the traceback of a failure."""

import argparse
import os
import sys
from pathlib import Path

import pytest
import torch

from ..speed.record import provenance
from . import ROOT
from .journal import Journal

MUON = ["tests/matrices/test_polar.py", "tests/matrices/test_optimizer.py"]
ROUNDING = ["tests/kernels/test_rounding.py", "tests/kernels/test_packing.py"]
STAGES = {
    "tests": ["tests/gpu/test_card.py", "tests/backends", "tests/rules", "tests/optim", *ROUNDING, *MUON],
    "hosts": ["tests/gpu/test_hosts.py", "tests/gpu/test_ranks.py"],
}
# A rehearsal only interprets the kernels, so it also compiles them for a card with its own Triton.
STAND_INS = {"tests": ["tests/kernels/test_compiled.py"]}
# More processes than this would compile the same kernels at once, each with a context on the card.
WORKERS = 8


class Recorder:
    """The first row says what is run, and each further one is a test's outcome."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        journal.add(provenance(device, ROOT / "tests"))

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.when == "call" or not report.passed:
            why = {} if report.passed else {"why": report.longreprtext}
            self.journal.add({"test": report.nodeid, "outcome": report.outcome, **why})

    pytest_collectreport = pytest_runtest_logreport

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        self.journal.add({"exit": int(exitstatus)})


class Sample:
    """Keeps the tests that are meant for a card, and the first of each other file."""

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        first = {item.path: item for item in reversed(items)}
        items[:] = [item for item in items if item.path.parent.name == "gpu" or first[item.path] is item]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.checks", description=__doc__)
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("--out", type=Path, required=True, help="the folder for the results")
    parser.add_argument("--toy", action="store_true", help="run a sample, in this process")
    options = parser.parse_args()
    path = options.out / f"{options.stage}.jsonl"
    path.unlink(missing_ok=True)
    arguments = ["-q", "--tb=short", "--continue-on-collection-errors", *STAGES[options.stage]]
    if options.toy:
        return pytest.main(
            [*arguments, *STAND_INS.get(options.stage, ())], [Recorder(Journal(path)), Sample()]
        )
    # The hosts' tests read what one launch of the ranks has left, so they stay in one process.
    workers = min(WORKERS, os.cpu_count() or 1) if options.stage == "tests" else 0
    return pytest.main([*arguments, f"--numprocesses={workers}"], [Recorder(Journal(path))])


if __name__ == "__main__":
    sys.exit(main())
