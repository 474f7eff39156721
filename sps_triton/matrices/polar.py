"""Brings a matrix's singular values close to 1 and keeps its singular vectors, by matrix products alone."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ..backends.choice import Backend, resolve

# Polar Express (Amsel et al., arXiv 2505.16932): the five maps σ ← a·σ + b·σ³ + c·σ⁵ that together take
# [0.001, 1] closest to 1.
_MAPS = (
    (8.287212, -23.595887, 17.300387),
    (4.107059, -2.947850, 0.544843),
    (3.948691, -2.908902, 0.551819),
    (3.318420, -2.488488, 0.510049),
    (2.300652, -1.668904, 0.418807),
)
# Each map is steep just past its range, where rounding may put a value, so it is given σ over this.
_MARGIN = 1.02
COEFFICIENTS = [(a / _MARGIN, b / _MARGIN**3, c / _MARGIN**5) for a, b, c in _MAPS]

# A matrix with a smaller norm is not blown up to a whole step.
EPS = 1e-8
# Below this side bfloat16 saves no time.
SMALL = 64
# From this side on, the tiles of a symmetric product's lower half are at most 9 in 16 of all.
LARGE = 1024

type Product = Callable[[Tensor, Tensor, Tensor | None, float, float], Tensor]
"""(a, b, c, α, β) → α·a·b + β·c, which is known to be symmetric."""


def precision(side: int, weights: torch.dtype) -> torch.dtype:
    """The type in which a matrix travels and is orthogonalised. `side` is its shorter one."""
    return weights if weights == torch.float64 else torch.float32 if side < SMALL else torch.bfloat16


@cache
def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return device.type != "cpu" or any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def _whole_product(a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float) -> Tensor:
    return a @ b if c is None else torch.baddbmm(c, a, b, alpha=alpha, beta=beta)


def _product(x: Tensor, backend: Backend) -> Product:
    if (
        x.is_cuda
        and x.dtype == torch.bfloat16
        and x.shape[1] >= LARGE
        and resolve(backend, x.device) == "triton"
    ):
        from ..kernels.triton_symmetric import symmetric_product

        return symmetric_product
    return _whole_product


def orthogonalise(batch: Tensor, scale: float, backend: Backend) -> None:
    """Replace each matrix U·Σ·Vᵀ of `batch` by about `scale`·U·Vᵀ."""
    wide = batch.mT if batch.shape[1] > batch.shape[2] else batch
    real = torch.promote_types(batch.dtype, torch.float32)
    norm = torch.linalg.vector_norm(wide, dim=(1, 2), keepdim=True, dtype=real)
    x = wide if _has_bfloat16(batch.device) else wide.to(real)
    x = x / norm.clamp_(min=EPS).to(x.dtype)
    product, maps = _product(x, backend), iter(COEFFICIENTS)
    # The Gram form makes two maps on the small matrix X·Xᵀ for one product with X. In bfloat16 a third would
    # be unstable.
    runs = (1, 2, 2) if 2 * x.shape[2] > 3 * x.shape[1] else (1, 1, 1, 1, 1)
    for done, run in enumerate(runs, 1):
        a, b, c = next(maps)
        gram = product(x, x.mT, None, 1.0, 0.0)
        z = product(gram, gram, gram, c, b)  # the map is X ← (a + Z)·X
        if run == 2:
            gram = product(z, gram, gram, 1.0, a)
            gram = product(z, gram, gram, 1.0, a)
            z.diagonal(dim1=1, dim2=2).add_(a)
            a, b, c = next(maps)
            z, a = product(product(gram, gram, gram, c, b), z, z, 1.0, a), 0.0
        factor = scale if done == len(runs) else 1.0
        # A tall matrix is multiplied from the right, so that it keeps its layout.
        operands = (x, z, x) if wide is batch else (x.mT, x.mT, z)
        x = torch.baddbmm(*operands, alpha=factor, beta=factor * a)
        x = x if wide is batch else x.mT
    wide.copy_(x)
