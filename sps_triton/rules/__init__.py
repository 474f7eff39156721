"""The formulas, each written once as plain arithmetic over the functions in `primitives`.

As they stand they run on Python floats and torch tensors. A `Dialect` rebuilds them for a compiler.
"""

from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any


class Dialect:
    """Translates formulas for one compiler, by giving their code other globals.

    Args:
        primitives: the compiler's version of each name in `primitives`, and any other global it needs.
        compile: the compiler's decorator.
        constant: wraps a module-level number.
    """

    def __init__(
        self,
        primitives: Mapping[str, Any],
        compile: Callable[[Any], Any],
        constant: Callable[[Any], Any] = lambda number: number,
    ) -> None:
        self._primitives = primitives
        self._compile = compile
        self._constant = constant
        self._translated: dict[Any, Any] = {}

    def __call__(self, formula: Any) -> Any:
        if formula not in self._translated:
            scope = {"__name__": formula.__module__, "__builtins__": __builtins__, **self._primitives}
            for name in set(formula.__code__.co_names) - scope.keys():
                value = formula.__globals__.get(name)
                if isinstance(value, FunctionType):
                    scope[name] = self(value)
                elif isinstance(value, int | float):
                    scope[name] = self._constant(value)
            self._translated[formula] = self._compile(FunctionType(formula.__code__, scope))
        return self._translated[formula]
