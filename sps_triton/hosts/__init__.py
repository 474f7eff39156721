"""All knowledge of other libraries' insides. An adapter loads only once its host is imported."""

from functools import partial
from importlib import import_module
from types import ModuleType

import wrapt

from . import accelerate, deepspeed, torch, trainer, trl

__all__ = ["accelerate", "deepspeed", "torch", "trainer", "trl"]

# A module of a host, and the adapter whose `install(module)` patches it.
ADAPTERS: dict[str, str] = {
    "transformers.trainer": "trainer",
}


def install() -> None:
    for host, adapter in ADAPTERS.items():
        wrapt.register_post_import_hook(partial(_load, adapter), host)


def _load(adapter: str, host: ModuleType) -> None:
    import_module(f".{adapter}", __name__).install(host)
