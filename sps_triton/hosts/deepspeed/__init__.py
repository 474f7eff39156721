"""The DeepSpeed adapter. Importing it does not import DeepSpeed."""

from . import engine

__all__ = ["engine"]
