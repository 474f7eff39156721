"""The list of all that we patch in other libraries, and of the private names that we use there.

A host whose insides have changed gives other optimizers no trouble, and ours a clear error when it is bound.
"""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Literal

import wrapt

# The oldest releases that we work with. There is no newest. A test holds pyproject.toml to these.
FLOORS = {"torch": "2.11", "deepspeed": "0.20.4", "transformers": "5.27.1", "accelerate": "1.16"}

type Original[T] = Callable[..., T]
"""The first argument of a wrapper: what it wraps."""


@dataclass(eq=False)
class Seam:
    """Some names that we rely on in one class, module or kind of object of a host."""

    package: str
    owner: str
    names: tuple[str, ...]
    why: str
    how: Literal["patched", "replaced", "used"]
    otherwise: str | None = None
    """What happens without it, where that is not our error at binding."""

    def require(self, owner: object) -> None:
        """Refuse to go on unless `owner` has all the names."""
        if missing := [name for name in self.names if not hasattr(owner, name)]:
            raise _changed(self.package, [f"{self.owner}.{name}" for name in missing])

    def wrap(self, owner: object, wrapper: Callable[..., object]) -> None:
        """Patch one object that a Polyak optimizer is being bound to."""
        if not _wrap(owner, self.names[0], wrapper):
            raise _changed(self.package, [f"{self.owner}.{self.names[0]}"])


SEAMS: list[Seam] = []


class Host:
    """Seams of the library `package` that are needed together."""

    def __init__(self, package: str) -> None:
        self.package = package
        self._unplaced: dict[Seam, str] = {}  # the needed patches that are not in place, and their modules

    def uses(self, owner: str, *names: str, why: str, otherwise: str | None = None) -> Seam:
        """Declare names of objects that exist only at binding, where `Seam.require` checks them."""
        SEAMS.append(seam := Seam(self.package, owner, names, why, "used", otherwise))
        return seam

    def replaces(self, owner: str, *names: str, why: str) -> Seam:
        """Declare names that get other values on single objects, as by `Seam.wrap` or `shadowed`."""
        SEAMS.append(seam := Seam(self.package, owner, names, why, "replaced"))
        return seam

    def patch[F: Callable](self, where: str, *, why: str, otherwise: str | None = None) -> Callable[[F], F]:
        """Make calls of `where` run the decorated `wrapper(original, *args, **kwargs)`.

        `where` is "module:function" or "module:Class.method", and is patched once the module is imported.
        The wrapper names its arguments as the host does. If it does not fit, the host is left alone and
        `require` raises, unless `otherwise` says why the run is safe without it.
        """
        module, _, path = where.partition(":")
        kind, _, name = path.rpartition(".")
        SEAMS.append(seam := Seam(self.package, kind or module, (name,), why, "patched", otherwise))
        if otherwise is None:
            self._unplaced[seam] = module

        def declare(wrapper: F) -> F:
            def place(imported: ModuleType) -> None:
                if _wrap(getattr(imported, kind, None) if kind else imported, name, wrapper):
                    self._unplaced.pop(seam, None)

            wrapt.register_post_import_hook(place, module)
            return wrapper

        return declare

    def require(self) -> None:
        """Refuse a host that is too old, or that a needed patch does not fit. Call it for ours only."""
        floor = FLOORS.get(self.package)
        if floor and release(version := import_module(self.package).__version__) < release(floor):
            raise RuntimeError(f"sps-triton needs {self.package} {floor} or later, not {version}: update it.")
        for module in set(self._unplaced.values()):
            with suppress(ImportError):
                import_module(module)
        if self._unplaced:
            raise _changed(self.package, [f"{seam.owner}.{seam.names[0]}" for seam in self._unplaced])


@contextmanager
def shadowed(instance: object, **attributes: object) -> Iterator[None]:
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


def release(version: str) -> tuple[int, ...]:
    """Only the leading numbers count: the torch of a vendor's container is 2.13.0a0+1a2b3c."""
    return tuple(map(int, re.findall(r"\d+", re.split(r"[^\d.]", version)[0])))


def _changed(package: str, names: list[str]) -> RuntimeError:
    version = import_module(package).__version__
    return RuntimeError(
        f"{package} {version} has changed or removed {', '.join(names)}, which sps-triton needs to get the "
        f"step size right: update sps-triton, or use an earlier release of {package}."
    )


def _wrap(owner: object, name: str, wrapper: Callable[..., object]) -> bool:
    original = getattr(owner, name, None)
    if not (callable(original) and _fits(wrapper, original)):
        return False

    @functools.wraps(original)
    def patched(*args: object, **kwargs: object) -> object:
        return wrapper(original, *args, **kwargs)

    unbound = isinstance(inspect.getattr_static(owner, name, None), staticmethod | classmethod)
    setattr(owner, name, staticmethod(patched) if unbound and isinstance(owner, type) else patched)
    if isinstance(owner, ModuleType):
        _rebind(original, patched)
    return True


def _rebind(old: object, new: object) -> None:
    """Reach the names that `from ... import` gave a function before it was patched."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module
            names.update({name: new for name, value in list(names.items()) if value is old})


def _fits(wrapper: Callable[..., object], original: Callable[..., object]) -> bool:
    """Whether `wrapper` takes all that `original` does: the first by position, and the rest also by name."""
    parameters = inspect.signature(original).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    hidden = any(p.kind == p.VAR_POSITIONAL for p in parameters)  # as by a decorator
    bind = inspect.signature(wrapper).bind_partial if hidden else inspect.signature(wrapper).bind
    try:
        bind(original, *named[:1], **{p.name: p for p in named[1:]})
    except TypeError:
        return False
    return True
