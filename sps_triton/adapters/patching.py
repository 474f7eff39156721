"""Patching a host whose insides may have changed: no trouble for other optimizers, a clear error for ours."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata
from typing import Any


class Host:
    """The patches of one library.

    Args:
        package: the name that it is installed under.
        tested: the versions that the adapter is tested on, in words.
    """

    def __init__(self, package: str, tested: str) -> None:
        self.package = package
        self.tested = tested
        self._missing: list[str] = []

    def patch(self, owner: Any, name: str, wrapper: Callable[..., Any], *, needed: bool = True) -> None:
        """Make a call of `owner.name` run `wrapper(original, *args, **kwargs)`.

        `owner` is a module, a class or an instance. For a method patched on its class, `self` is the first
        of `args`. If there is no such name, nothing happens until `require`, and then only if it is `needed`.
        """
        original = getattr(owner, name, None)
        if not callable(original):
            if needed:
                self._missing.append(_qualified(owner, name))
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
                f"sps-triton needs to get the step size right: use {self.package} {self.tested}, or update "
                "sps-triton."
            )


@contextmanager
def shadowed(instance: Any, **attributes: Any) -> Iterator[None]:
    """Give `instance` other attributes or methods for a while."""
    own = vars(instance)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def _qualified(owner: Any, name: str) -> str:
    named = owner if isinstance(owner, type) or inspect.ismodule(owner) else type(owner)
    return f"{named.__name__}.{name}"
