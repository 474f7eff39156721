"""A stage's results, one to a line. Lines are only ever added, so a cut loses none that is finished."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

type Row = dict[str, Any]


def read(path: Path) -> list[Row]:
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(json.JSONDecodeError):  # the line that a cut fell in
            rows.append(json.loads(line))
    return rows


class Journal:
    """A new file starts with the rows of the one of its name in `earlier`, so that it can replace that."""

    def __init__(self, path: Path, earlier: Path | None = None) -> None:
        self.path, self.rows = path, read(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not path.read_bytes().endswith(b"\n"):
            self._write("")
        for row in read(earlier / path.name) if earlier and not self.rows else ():
            self.add(row)

    def _write(self, line: str) -> None:
        with self.path.open("a") as file:
            print(line, file=file)

    def add(self, row: Row) -> None:
        self.rows.append(row)
        self._write(json.dumps(row, separators=(",", ":")))
