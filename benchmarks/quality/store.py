"""Results kept in a JSON file, so that a run is made once and an interrupted benchmark carries on."""

import argparse
import json
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results"
OUT_OF_TIME = 75  # sysexits' EX_TEMPFAIL


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--results", type=Path, default=RESULTS, help="runs stored here are not made again")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no run after this long")


class Store:
    def __init__(self, path: Path, seconds: float = math.inf) -> None:
        self.path, self.deadline = path, time.monotonic() + seconds
        self.entries: dict[str, Any] = json.loads(path.read_text("utf-8")) if path.exists() else {}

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
