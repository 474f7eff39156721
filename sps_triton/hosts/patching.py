"""Patching a host whose insides may have changed: no trouble for other optimizers, a clear error for ours."""

import functools
import inspect
from collections.abc import Callable
from importlib import metadata
from typing import Any

from ..versions import tested
from .registry import _fits, shadowed

__all__ = ["Host", "shadowed"]


class Host:
    """The patches of the library that is installed as `package`."""

    def __init__(self, package: str) -> None:
        self.package = package
        self._missing: list[str] = []

    def patch(self, owner: Any, name: str, wrapper: Callable[..., Any], *, needed: bool = True) -> None:
        """Make a call of `owner.name` run `wrapper(original, *args, **kwargs)`.

        `owner` is a module, a class or an instance. For a method patched on its class, `self` is the first
        of `args`. If there is no such name, or it takes arguments that `wrapper` does not, nothing happens
        until `require`, and then only if it is `needed`.
        """
        original = getattr(owner, name, None)
        if not (callable(original) and _fits(wrapper, original)):
            if needed:
                changed = " with the known arguments" if callable(original) else ""
                self._missing.append(_qualified(owner, name) + changed)
            return

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        unbound = isinstance(inspect.getattr_static(owner, name, None), staticmethod | classmethod)
        setattr(owner, name, staticmethod(patched) if unbound and isinstance(owner, type) else patched)

    def require(self, owner: Any = None, *names: str) -> None:
        """Refuse to go on unless every needed patch found its place, and `owner` has all of `names`.

        Call it when a Polyak optimizer is bound, and never for another.
        """
        missing = self._missing + [_qualified(owner, name) for name in names if not hasattr(owner, name)]
        if missing:
            raise RuntimeError(
                f"{self.package} {metadata.version(self.package)} has no {', '.join(missing)}, which "
                f"sps-triton needs to get the step size right: use {self.package} {tested(self.package)}, or "
                "update sps-triton."
            )


def _qualified(owner: Any, name: str) -> str:
    named = owner if isinstance(owner, type) or inspect.ismodule(owner) else type(owner)
    return f"{named.__name__}.{name}"
