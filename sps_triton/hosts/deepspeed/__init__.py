"""The DeepSpeed adapter. Importing it does not import DeepSpeed."""

from . import engine  # noqa: F401
