"""torch's ZeroRedundancyOptimizer, which gives each rank's optimizer a different part of the parameters."""

from typing import Any

from ...optim import PolyakOptimizer
from ..registry import Host, Original

HOST = Host("torch")
OUTER = HOST.uses(
    "ZeroRedundancyOptimizer", "_optim_defaults", "_partition_parameters", why="They hold our keywords."
)


@HOST.patch(
    "torch.distributed.optim.zero_redundancy_optimizer:ZeroRedundancyOptimizer._init_local_optimizer",
    why="Each rank's optimizer holds different parameters.",
    otherwise="The first step's check of replicas stops the run.",
)
def _init_local(original: Original[None], outer: Any, *args: object, **kwargs: object) -> None:
    kind = getattr(outer, "_optim_constructor", None)
    if not (isinstance(kind, type) and issubclass(kind, PolyakOptimizer)):
        return original(outer, *args, **kwargs)
    OUTER.require(outer)
    # It has copied every keyword into the groups, where a Teacher would be saved with them.
    outer._optim_defaults = dict(outer._optim_defaults)
    for group in [outer.defaults, *outer.param_groups, *outer._partition_parameters()[outer.rank]]:
        for name in PolyakOptimizer.OWN_OPTIONS:
            group.pop(name, None)
    original(outer, *args, **kwargs)
    inner = outer.optim
    inner.process_group = outer.process_group
    inner.sole_holder = True

    def keep_record(optimizer: PolyakOptimizer, _: object) -> None:
        """The outer groups are the ones that are saved, and they overwrite the inner ones at each step."""
        for group in outer.param_groups:
            optimizer.tracker.stamp(group)

    inner.register_state_dict_post_hook(keep_record)
    return None
