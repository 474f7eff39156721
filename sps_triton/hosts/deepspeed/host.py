"""What the parts of the DeepSpeed adapter share."""

from typing import Any

from ..patching import Host

HOST = Host("deepspeed")


def nothing(*args: Any, **kwargs: Any) -> None:
    """Stands in for a pass of DeepSpeed's that the Polyak step has made needless."""
