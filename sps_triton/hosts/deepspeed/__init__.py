"""The DeepSpeed adapter. Importing it, or its `config` module, does not import DeepSpeed."""

from .engine import install

__all__ = ["install"]
