"""Notices a gradient that gains or loses a backward pass behind the engine's back."""

from collections.abc import Iterable

from torch import Tensor
from torch.utils.hooks import unserializable_hook


def _holds_gradient(parameter: Tensor) -> bool:
    return parameter.grad is not None or getattr(parameter, "grad_accum", None) is not None


class Watch:
    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._witness: Tensor | None = None
        self.in_engine = False
        self.bypassed: Tensor | None = None
        """A parameter that was reached by a backward pass of which the engine did not know."""
        hook = unserializable_hook(lambda parameter: self._saw(parameter))
        # Not the last: a tiled loss adds to the head's gradient during the forward.
        for i in {0, (len(self._parameters) - 1) // 2} if self._parameters else ():
            self._parameters[i].register_post_accumulate_grad_hook(hook)

    def _saw(self, parameter: Tensor) -> None:
        if not self.in_engine:
            self.bypassed = parameter

    def note_gradient(self) -> None:
        self._witness = next(filter(_holds_gradient, self._parameters), None)

    def dropped(self) -> bool:
        """Whether the gradient that was last noted on the parameters is gone."""
        return self._witness is not None and not _holds_gradient(self._witness)
