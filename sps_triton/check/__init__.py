"""`sps-triton check`: what would stop a job, found before it waits in a queue. It imports no host."""

from typing import Literal

type Kind = Literal["ok", "note", "problem"]
type Finding = tuple[Kind, str]
"""One line of the report."""
