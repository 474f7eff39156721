"""The files of a scoring job: finished blocks beside the output, and the output once all are there.

Everything appears by a rename, so jobs may be killed at any time, or run at once on a shared file system.
"""

import contextlib
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

_MARKER = "sps_triton_job.txt"


class Block(NamedTuple):
    """Consecutive examples of one split."""

    split: int
    start: int
    stop: int


class Parts:
    """`job` identifies the data, the teacher and the column, so that the blocks of two jobs never mix."""

    def __init__(self, output: Path, job: str) -> None:
        self.output, self._job = output, job
        self.folder = output.with_name(f"{output.name}.parts") / job

    def finished(self) -> bool:
        """Whether the output is this job's. Anything else in its place is refused."""
        if not self.output.exists() or (self.output.is_dir() and not any(self.output.iterdir())):
            return False
        marker = self.output / _MARKER
        if not (marker.is_file() and marker.read_text(encoding="ascii") == self._job):
            raise FileExistsError(f"{self.output} exists, and is never overwritten: choose another output.")
        return True

    def _path(self, block: Block) -> Path:
        return self.folder / f"{block.split}-{block.start}-{block.stop}.npy"

    def __contains__(self, block: Block) -> bool:
        return self._path(block).exists()

    def __getitem__(self, block: Block) -> np.ndarray:
        try:
            return np.load(path := self._path(block), allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise ValueError(f"{path} is damaged: remove it and run the command again.") from error

    def __setitem__(self, block: Block, records: np.ndarray) -> None:
        np.save(temporary := self.folder / f"{uuid.uuid4().hex}.npy", records)
        temporary.replace(self._path(block))

    def publish(self, save: Callable[[Path], None]) -> None:
        try:
            save(temporary := self.folder / uuid.uuid4().hex)
            (temporary / _MARKER).write_text(self._job, encoding="ascii")
            temporary.replace(self.output)
        finally:
            shutil.rmtree(temporary, ignore_errors=True)

    def clean_up(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        with contextlib.suppress(OSError):  # another job's blocks may be in it
            self.folder.parent.rmdir()
