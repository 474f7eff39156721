"""Sorts a step's shards into buckets, again only when something about them has changed."""

from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..directions.direction import Direction
from ..formulas.records import PARTIAL_WIDTH
from ..kernels.table import Signature
from .choice import Backend, bucket_type, miss_numba, resolve, scalar_device
from .interface import Bucket, Shards
from .torch_chunks import blocks

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Plan:
    """Runs the two passes over a step's shards.

    The kernels write through raw addresses. So every address, size, type and layout is read from the live
    tensors at every step, and a bucket is used again only if all are what it was built from.
    """

    def __init__(self, backend: Backend, direction: Direction) -> None:
        self._backend = backend
        self._direction = direction
        self._description: object = None
        self._unchanged: Callable[..., bool] = _never
        self._buckets: list[Bucket] = []

    def take(self, shards: Shards, exact: bool = False) -> None:
        """Make the buckets those of `shards`."""
        addresses = _gradient_addresses(shards.g)
        written = shards.x + shards.d + shards.v + shards.scales
        real = all(addresses) or list(map(bool, addresses))
        description = (
            list(map(Tensor.data_ptr, written)),
            real,
            shards.group,
            shards.copies,
            shards.seed,
            exact,
        )
        if description != self._description or not self._unchanged(*written, *shards.g):
            self._buckets = self._sort(shards, exact)
            self._description, self._unchanged = description, _watch(written + shards.g)
        for bucket in self._buckets:
            bucket.point_at(addresses)

    def reduce(self, shards: Shards, settings: Tensor, tracker: Tensor, exact: bool) -> Tensor:
        """Rows of partial sums, on the tracker's device. They come from the gradient alone unless `exact`."""
        self.take(shards, exact)
        partials = [
            bucket.reduce(shards, *_beside(bucket, settings, tracker)).to(tracker.device)
            for bucket in self._buckets
        ]
        if len(partials) == 1:
            return partials[0]
        return torch.cat(partials) if partials else tracker.new_zeros(1, PARTIAL_WIDTH)

    def update(self, shards: Shards, settings: Tensor, tracker: Tensor) -> None:
        """Step the shards of the last `take` or `reduce`."""
        for bucket in self._buckets:
            bucket.update(shards, *_beside(bucket, settings, tracker))
        # Autograd must notice a graph that saved the old weights.
        torch.autograd.graph.increment_version(shards.x)

    def _sort(self, shards: Shards, exact: bool) -> list[Bucket]:
        members: dict[tuple[Backend, torch.device, Signature], list[int]] = defaultdict(list)
        extents = []
        for i, x in enumerate(shards.x):
            arrays = shards.arrays(i)
            _check(arrays, shards.scales[i] if shards.scales else None)
            if x.numel() == 0:
                continue
            backend = resolve(self._backend, x.device)
            if _is_flat(arrays) and all(map(_is_its_bytes, arrays)):
                extents.append((x.data_ptr(), x.data_ptr() + x.nbytes))
            else:
                backend = "torch"
            signature = Signature(
                x=x.dtype,
                g=arrays[1].dtype,
                state=arrays[2].dtype if shards.d else torch.float32,
                direction=self._direction,
                exact=exact and bool(shards.d),
            )
            members[backend, x.device, signature].append(i)
        if any(start < end for (_, end), (start, _) in pairwise(sorted(extents))):
            raise ValueError(
                "Two different parameters share memory, so neither has the whole gradient of those weights. "
                "Tie weights by using one Parameter in both places: `head.weight = embedding.weight`."
            )
        if self._backend == "auto":
            miss_numba(sum(x.numel() for x in shards.x if x.is_cpu))
        return [
            bucket_type(backend, signature)(shards, indices, signature)
            for (backend, _, signature), indices in members.items()
        ]


def _beside(bucket: Bucket, settings: Tensor, tracker: Tensor) -> tuple[Tensor, Tensor]:
    """The scalars where the bucket can read them, for a model that is split over devices."""
    if bucket.device == tracker.device:
        return settings, tracker
    device = scalar_device(bucket.device)
    return settings.to(device), tracker.to(device)


def _gradient_addresses(gradients: list[Tensor]) -> list[int]:
    try:
        return list(map(Tensor.data_ptr, gradients))
    except RuntimeError:
        if all(g.layout == torch.strided for g in gradients):
            raise
        raise ValueError(
            "A gradient is sparse, and the Polyak optimizers take dense gradients only: build the "
            "embedding with sparse=False."
        ) from None


def _never(*_: Tensor) -> bool:
    return False


def _watch(arrays: list[Tensor]) -> Callable[..., bool]:
    """Tells whether as many tensors have the classes, types, devices, shapes and strides of these."""
    try:
        # The compiler's check takes a third of the time of asking each tensor for those from Python.
        guards: Any = torch._C._dynamo.guards.TensorGuards
        return guards(*arrays, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (AttributeError, TypeError):
        return _never


def _check(arrays: list[Tensor], scales: Tensor | None) -> None:
    x, g, *state = arrays
    if x.dtype not in DTYPES or g.dtype not in DTYPES:
        raise ValueError(
            f"A parameter is {x.dtype} with a {g.dtype} gradient. The Polyak optimizers train float32, "
            "bfloat16, float16 and float64 tensors: convert it, or freeze it with requires_grad_(False)."
        )
    alike = (
        all(a.shape == x.shape and a.device == x.device for a in arrays) and len({s.dtype for s in state}) < 2
    )
    if scales is None:
        alike &= all(s.dtype in DTYPES for s in state)
    else:
        wanted = (blocks(x.numel()), len(state)), x.device, torch.uint8, torch.int8
        alike &= (scales.shape, scales.device, scales.dtype, state[0].dtype) == wanted
        alike &= scales.is_contiguous()
    if not alike:
        found = ", ".join(f"{tuple(a.shape)} {a.dtype} on {a.device}" for a in arrays)
        raise ValueError(
            f"A parameter, its gradient and its optimizer state no longer match: {found}. After resizing a "
            "parameter, drop its state with `del optimizer.state[parameter]`. After moving a model, move the "
            "state too with `optimizer.load_state_dict(optimizer.state_dict())`."
        )


def _is_its_bytes(array: Tensor) -> bool:
    """Autograd may leave a gradient with a negation pending, and a subclass may mean anything."""
    return not array.is_neg() and type(array).__torch_dispatch__ is Tensor.__torch_dispatch__


def _is_flat(arrays: list[Tensor]) -> bool:
    """Whether each array is one gapless run of real memory, with the same element at the same offset."""
    order = sorted(range(arrays[0].ndim), key=arrays[0].stride, reverse=True)
    return all(
        a.data_ptr() and a.data_ptr() % a.itemsize == 0 and a.permute(order).is_contiguous() for a in arrays
    )
