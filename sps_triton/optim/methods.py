"""SPS, SPS-IMA and SPS-Adam (Gower et al., arXiv 2504.01898).

f is the loss, ℓ its target and g the gradient. The formulas here are the published ones, which
`safeguard=False` runs; the default is in `rules.default`.
"""

from typing import Literal, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..directions import adam, ima, sgd
from ..engine.options import Options
from .base import PolyakOptimizer


class SPS(PolyakOptimizer):
    """The stochastic Polyak step, which keeps no state for each weight.

    η = [f − ℓ]₊ / ‖g‖²,  x ← x − η·g

    The arguments are those of `PolyakOptimizer`.
    """

    DIRECTION = sgd.DIRECTION

    def __init__(self, params: ParamsT, lr: float | Tensor = 1.0, **options: Unpack[Options]) -> None:
        super().__init__(params, lr, {}, **options)


class SPSIMA(PolyakOptimizer):
    """The Polyak step with momentum, as a moving average of the iterates z.

    η = [f − ℓ + ⟨g, z − x⟩]₊ / ‖g‖²,  z ← z − η·g,  x ← x + α·(z − x)

    Args:
        momentum: 1 − α, or "average" for α = 1/(1 + t). The rest are those of `PolyakOptimizer`.
    """

    DIRECTION = ima.DIRECTION

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        *,
        momentum: float | Literal["average"] = 0.8,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, lr, {"momentum": momentum}, **options)


class SPSAdam(PolyakOptimizer):
    """SPS-IMA in the metric of Adam's second moment, D = √v̂ + ε.

    η = [f − ℓ + ⟨g, z − x⟩]₊ / Σ g²/D,  z ← z − η·g/D,  x ← x + α·(z − x)

    Args:
        betas: the momentum of `SPSIMA`, and the decay of the second moment.
        eps: ε. The rest are those of `PolyakOptimizer`.
    """

    DIRECTION = adam.DIRECTION

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        *,
        betas: tuple[float | Literal["average"], float] = (0.8, 0.95),
        eps: float = 1e-8,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, lr, {"betas": betas, "eps": eps}, **options)
