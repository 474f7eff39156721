"""Which part of a tensor is on this rank, how many ranks hold the same part, and the one all-reduce."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

type Group = dist.ProcessGroup | Literal["local"] | None
type Groups = tuple[dist.ProcessGroup, ...]
"""Those over which one whole copy of a tensor is spread: a sum over each in turn covers it."""

_splits = WeakIdKeyDictionary()


@dataclass(frozen=True)
class Ranks:
    """The processes that train one model together."""

    group: "dist.ProcessGroup | None" = None
    size: int = 1

    @staticmethod
    def of(group: Group) -> "Ranks":
        """Asked at every step, because an optimizer is often made before its process group."""
        if isinstance(group, str) or not (dist.is_available() and dist.is_initialized()):
            return Ranks()
        size = dist.get_world_size(group)
        if size < 1:
            raise ValueError("This process is not in the optimizer's process_group: pass the one it is in.")
        return Ranks(group, size)

    @property
    def rank(self) -> int:
        return dist.get_rank(self.group) if self.size > 1 else 0

    def add_up(self, values: Tensor) -> None:
        """Replace `values` by their sum over the ranks."""
        if f"{values.device.type}:" in dist.get_backend_config(self.group):
            dist.all_reduce(values, group=self.group)
            return
        # An offloaded step computes on the CPU, which NCCL does not serve.
        moved = values.to(torch.accelerator.current_accelerator())
        dist.all_reduce(moved, group=self.group)
        values.copy_(moved)


def add_up_over(groups: Groups, values: Tensor) -> None:
    for group in groups:
        Ranks(group, dist.get_world_size(group)).add_up(values)


class Part(NamedTuple):
    """This rank's elements of one of the model's tensors."""

    values: Tensor
    shape: Sequence[int]
    size: int  # of the whole tensor
    groups: Groups
    holders: int  # the ranks that have a part of it, or of a copy of it


class Box(NamedTuple):
    """Some of a tensor's elements, as `as_strided` would take them from a contiguous one."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @property
    def length(self) -> int:
        return math.prod(self.size)


class Place(NamedTuple):
    """Where the elements of one of the model's tensors are stepped."""

    parameter: Tensor
    values: Tensor  # those that this rank steps
    device: torch.device  # on which the ranks can exchange them
    cut: Ranks = Ranks()  # those that have one whole copy between them
    copies: tuple[Ranks, ...] = ()  # those that step the same elements as this one, along each side of a mesh
    box: Box | None = None  # where `values` lie, unless they are the run that follows the lower ranks'


def declare_split(parameter: Tensor, groups: Groups, tensors: Sequence[tuple[Sequence[int], slice]]) -> None:
    """Say that a plain tensor is flat, and one of the shards that are spread over `groups`.

    `tensors` are those of the model that it has elements of: each one's whole shape, and where those lie.
    """
    _splits[parameter] = groups, tensors


def parts(parameter: Tensor, ranks: Ranks, sole_holder: bool) -> list[Part]:
    """What a parameter holds of the model's tensors."""
    groups, tensors = _splits.get(parameter) or (_cut_over(parameter), [(parameter.shape, slice(None))])
    values, holders = local(parameter).detach().reshape(-1), 1 if sole_holder else ranks.size
    return [Part(values[place], shape, math.prod(shape), groups, holders) for shape, place in tensors]


def is_split(parameter: Tensor) -> bool:
    return parameter in _splits


def whole_shapes(parameter: Tensor) -> list[Sequence[int]]:
    """Of the model's tensors that a parameter has elements of, on any rank."""
    if parameter in _splits:
        return [shape for shape, _ in _splits[parameter][1]]
    return [getattr(parameter, "ds_shape", parameter.shape)]


def whole_shape(parameter: Tensor) -> Sequence[int]:
    """One that joins several tensors counts as a vector."""
    first, *others = whole_shapes(parameter)
    return (parameter.numel(),) if others else first


def place(parameter: Any, ranks: Ranks) -> Place:
    """A plain tensor is taken to be the same on all `ranks`."""
    values = local(parameter).detach()
    if parameter in _splits and (groups := _splits[parameter][0]):
        backend = dist.get_backend_config(groups[0])
        device = values.device if f"{values.device.type}:" in backend else torch.device("cuda")
        return Place(parameter, values, device, Ranks.of(groups[0]))
    if not is_dtensor(parameter):
        return Place(parameter, values, values.device, copies=(ranks,) * (ranks.size > 1))
    mesh, repeats = parameter.device_mesh, [each.is_replicate() for each in parameter.placements]
    sides = [
        (Ranks.of(group), each)
        for group, each in zip(mesh_groups(parameter), parameter.placements, strict=True)
    ]
    cuts = [(side, each) for side, each in sides if side.size > 1 and not each.is_replicate()]
    copies = tuple(side for side, each in sides if side.size > 1 and each.is_replicate())
    device = values.device if values.device.type == mesh.device_type else torch.device(mesh.device_type)
    if not cuts or (len(cuts) == 1 and cuts[0][1] == torch.distributed.tensor.Shard(0)):
        return Place(parameter, values, device, cuts[0][0] if cuts else Ranks(), copies)
    chunk, *others = parameter.__create_chunk_list__()
    if others or tuple(chunk.sizes) != values.shape:
        raise ValueError(f"SPSMuon does not run with a matrix that is placed as {parameter.placements}.")
    stride = torch.empty(parameter.shape, device="meta").stride()
    box = Box(tuple(values.shape), stride, sum(map(math.prod, zip(chunk.offsets, stride, strict=True))))
    mine = tuple(at if same else slice(None) for at, same in zip(mesh.get_coordinate(), repeats, strict=True))
    cut = cuts[0][0] if len(cuts) == 1 else _together(tuple(mesh.mesh[mine].flatten().tolist()), cuts[0][0])
    return Place(parameter, values, device, cut, copies, box)


@cache
def _together(members: tuple[int, ...], like: Ranks) -> Ranks:
    backend = dist.get_backend(like.group)
    group: Any = dist.new_group(list(members), backend=backend, use_local_synchronization=True)
    return Ranks.of(group)


def reshard(model: torch.nn.Module) -> None:
    """Under FSDP2, a forward with no backward leaves gathered copies in place of the parameters."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()


def all_whole(tensors: list[Tensor]) -> bool:
    """A quick test that there are no shards among `tensors`."""
    plain = set(map(type, tensors)) <= {torch.nn.Parameter, Tensor}
    return plain and not (_splits and any(tensor in _splits for tensor in tensors))


def is_dtensor(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """The elements on this rank, in the tensor's own memory."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def local_gradient(parameter: Any) -> Tensor:
    """The complete gradient of `local(parameter)`."""
    gradient = parameter.grad
    if is_dtensor(gradient) and gradient.placements != parameter.placements:
        # Sequence parallelism leaves a norm's gradient as partial sums.
        gradient = gradient.redistribute(placements=parameter.placements).to_local()
        return gradient.wait() if hasattr(gradient, "wait") else gradient
    return local(gradient)


def copies(parameter: Any, ranks: Ranks) -> int:
    """How many of the ranks hold the same elements as this one."""
    parts = math.prod(map(dist.get_world_size, _splits[parameter][0])) if parameter in _splits else 1
    if is_dtensor(parameter):
        sizes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
        parts *= math.prod(size for size, placement in sizes if not placement.is_replicate())
    if ranks.size % parts:
        raise ValueError(
            f"A parameter is split over {parts} ranks, but the optimizer's process_group has {ranks.size}: "
            "pass the group of all ranks that train this model, or leave process_group out."
        )
    return ranks.size // parts


def presumed_replica(parameter: Any, ranks: Ranks) -> bool:
    """Whether `copies` rests on a guess: that ranks of which the tensor knows nothing repeat it."""
    if is_dtensor(parameter):
        return parameter.device_mesh.size() < ranks.size
    return ranks.size > 1 and not (parameter in _splits and _splits[parameter][0])


def mesh_groups(parameter: Any) -> Groups:
    """Those of all sides of a DTensor's mesh."""
    return tuple(parameter.device_mesh.get_all_groups()) if is_dtensor(parameter) else ()


def _cut_over(parameter: Any) -> Groups:
    sides = zip(mesh_groups(parameter), getattr(parameter, "placements", ()), strict=False)
    return tuple(group for group, placement in sides if not placement.is_replicate())
