"""The versions of DeepSpeed that the adapter knows."""

from typing import Any

from ..patching import Host

# Earlier releases lose accumulated gradients, or the optimizer's state on resuming.
OLDEST = "0.18.9"
HOST = Host("deepspeed", f"{OLDEST} to 0.20")


def nothing(*args: Any, **kwargs: Any) -> None:
    """Stands in for a pass of DeepSpeed's that the Polyak step has made needless."""
