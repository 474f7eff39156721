"""Checks that what `Topology` counts as the copies of a parameter are, and will stay, the same."""

from collections.abc import Callable, Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from .topology import Piece, Topology, held

# Relative to a tensor's norm. The sums of two different shards differ by about that norm.
TOLERANCE = 1e-3


def require_equal_values(topology: Topology) -> None:
    for name, (most, least, norm) in _largest(topology, _sum_and_norm):
        if most + least > TOLERANCE * norm:
            raise RuntimeError(
                f"{name} differs between the ranks that should hold copies of it. If it is a shard, set "
                "`tensor_model_parallel = True` on it, as Megatron does; if not, give it the same values."
            )


def require_equal_cuts(topology: Topology, pieces: Iterable[Piece]) -> None:
    """For a step that rounds stochastically, with random bits that go by an element's place in its piece."""
    sizes = {piece.parameter: piece.size for piece in pieces}
    for name, (most, least) in _largest(topology, lambda p: [sizes.get(p, 0), -sizes.get(p, 0)]):
        if most + least:
            raise ValueError(
                f"ZeRO cuts the copies of {name} at different places, so with 8-bit or 16-bit state they "
                'would be rounded differently and drift apart: use state_dtype "float32", and fp32 masters.'
            )


def _sum_and_norm(parameter: Tensor) -> list[float]:
    with held(parameter) as values:
        total = float(values.detach().sum(dtype=torch.float32))
        return [total, -total, float(torch.linalg.vector_norm(values.detach(), dtype=torch.float32))]


def _claims(topology: Topology) -> Iterator[tuple[list[Tensor], dist.ProcessGroup | None]]:
    """Parameters, with the process group whose ranks should each hold a copy of them."""
    yield from (([weight], group) for weight, group in topology.tied if weight in topology.groups)
    if topology.tensor_ranks > 1:
        whole = [p for p in topology.groups if p.requires_grad and not topology.is_split(p)]
        # ZeRO-3 may cut a parameter over the tensor-parallel ranks too, which leaves no copies.
        parts = {p: dist.get_world_size(p.ds_process_group) for p in whole if hasattr(p, "ds_process_group")}
        if replicas := [p for p in whole if parts.get(p, 1) <= topology.data_ranks]:
            yield replicas, topology.tensor_group


def _largest(topology: Topology, figures: Callable[[Tensor], list[float]]) -> list[tuple[str, list[float]]]:
    """Each copied parameter's name, and the maximum of each of its `figures` over the copies."""
    from deepspeed.accelerator import get_accelerator

    found: list[tuple[str, list[float]]] = []
    for parameters, group in _claims(topology):
        device = get_accelerator().current_device_name()
        rows = torch.tensor(list(map(figures, parameters)), dtype=torch.float64, device=device)
        dist.all_reduce(rows, op=dist.ReduceOp.MAX, group=group)
        names = [topology.names.get(parameter, "a parameter") for parameter in parameters]
        found += zip(names, rows.tolist(), strict=True)
    return found
