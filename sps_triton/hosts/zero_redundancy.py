"""torch's ZeroRedundancyOptimizer, which gives each rank's optimizer a different part of the parameters."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..optim import PolyakOptimizer
from .patching import Host

HOST = Host("torch")


def install(module: ModuleType) -> None:
    # Should the patch find no place, the first step's check of replicas stops the run.
    HOST.patch(getattr(module, "ZeroRedundancyOptimizer", module), "_init_local_optimizer", _init_local)


def _init_local(original: Callable[..., None], outer: Any, *args: Any, **kwargs: Any) -> None:
    kind = getattr(outer, "_optim_constructor", None)
    if not (isinstance(kind, type) and issubclass(kind, PolyakOptimizer)):
        return original(outer, *args, **kwargs)
    HOST.require(outer, "_optim_defaults", "_partition_parameters")
    # It has copied every keyword into the groups, where a Teacher would be saved with them.
    outer._optim_defaults = dict(outer._optim_defaults)
    for group in [outer.defaults, *outer.param_groups, *outer._partition_parameters()[outer.rank]]:
        for name in PolyakOptimizer.OWN_OPTIONS:
            group.pop(name, None)
    original(outer, *args, **kwargs)
    inner = outer.optim
    inner.process_group = outer.process_group
    inner.sole_holder = True

    def keep_record(optimizer: PolyakOptimizer, _: Any) -> None:
        """The outer groups are the ones that are saved, and they overwrite the inner ones at each step."""
        for group in outer.param_groups:
            optimizer.tracker.stamp(group)

    inner.register_state_dict_post_hook(keep_record)
    return None
