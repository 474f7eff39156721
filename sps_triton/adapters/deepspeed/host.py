"""The versions of DeepSpeed that the adapter knows, and the means of changing one engine's behaviour."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..patching import Host

# Earlier releases lose accumulated gradients, or the optimizer's state on resuming.
OLDEST = "0.18.9"
HOST = Host("deepspeed", f"{OLDEST} to 0.20")


def nothing(*args: Any, **kwargs: Any) -> None:
    """Stands in for a pass of DeepSpeed's that the Polyak step has made needless."""


@contextmanager
def shadowed(instance: Any, **attributes: Any) -> Iterator[None]:
    """Give `instance` other attributes or methods for a while."""
    own = vars(instance)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)
