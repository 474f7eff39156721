"""Hands one formula to several compilers."""

from collections.abc import Callable, Mapping
from types import FunctionType

from .primitives import Formula


class Dialect:
    """Translates formulas for one compiler, by giving their code other globals.

    Args:
        primitives: the compiler's version of each name in `primitives`, and any other global it needs.
        compile: the compiler's decorator.
        constant: wraps a module-level number.
    """

    def __init__(
        self,
        primitives: Mapping[str, object],
        compile: Callable[[Formula], Formula],
        constant: Callable[[float], object] = lambda number: number,
    ) -> None:
        self._primitives = primitives
        self._compile = compile
        self._constant = constant
        self._translated: dict[Formula, Formula] = {}

    def __call__(self, formula: Formula) -> Formula:
        if formula not in self._translated:
            known = formula.__globals__
            records = {name: value for name, value in known.items() if hasattr(value, "_fields")}
            scope = {
                "__name__": formula.__module__,
                "__builtins__": __builtins__,
                **records,
                **self._primitives,
            }
            for name in set(formula.__code__.co_names) - scope.keys():
                if isinstance(value := known.get(name), FunctionType):
                    scope[name] = self(value)
                elif isinstance(value, int | float):
                    scope[name] = self._constant(value)
            self._translated[formula] = self._compile(FunctionType(formula.__code__, scope))
        return self._translated[formula]
