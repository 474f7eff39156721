"""Results kept in a JSON file, so that a run is made once and an interrupted benchmark carries on."""

import argparse
import json
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
RESULTS = HERE / "results"
OUT_OF_TIME = 75  # sysexits' EX_TEMPFAIL

# The source that a result depends on: that of a run, and for our optimizers that of their arithmetic too.
RUNS = [
    HERE / f"{name}.py"
    for name in ("baselines", "data", "models", "muon", "pretrained", "schedule_free", "training")
]
_PACKAGE = HERE.parents[1] / "sps_triton"
_SHARED = ("rules/default", "rules/published", "rules/rule", "rules/stage", "engine/survey")
_DIRECTIONS = ("directions/sgd", "directions/ima", "directions/adam")
_MUON = ("rules/muon", "directions/muon", "matrices/polar", "matrices/roles", "matrices/plan")
RULE = [_PACKAGE / f"{name}.py" for name in _SHARED + _DIRECTIONS]
ARITHMETIC = {
    "peers": [],
    "ours": RULE,
    "int8": [*RULE, _PACKAGE / "formulas/packing.py"],
    "muon": [*RULE, *(_PACKAGE / f"{name}.py" for name in _MUON)],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--results", type=Path, default=RESULTS, help="runs stored here are not made again")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no run after this long")


class Store:
    """`source` is the fingerprint of the code behind the results. Those of any other are made again."""

    def __init__(self, path: Path, source: str, seconds: float = math.inf) -> None:
        self.path, self.deadline = path, time.monotonic() + seconds
        self.entries: dict[str, Any] = json.loads(path.read_text("utf-8")) if path.exists() else {}
        if self.entries.setdefault("source", source) != source:
            print(f"{path.name} is from an older source, so its runs are made again.", file=sys.stderr)
            self.entries = {"source": source}

    def get(self, key: str, compute: Callable[[], Any]) -> Any:
        if key not in self.entries:
            if time.monotonic() > self.deadline:
                print(f"Stopped before {key!r}: run the command again to carry on.", file=sys.stderr)
                sys.exit(OUT_OF_TIME)
            self.entries[key] = compute()
            lines = (f"{json.dumps(k, ensure_ascii=False)}: {json.dumps(v)}" for k, v in self.entries.items())
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
        return self.entries[key]
