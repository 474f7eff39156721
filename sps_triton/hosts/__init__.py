"""All knowledge of other libraries' insides. A patch waits until its host is imported."""

from . import accelerate, deepspeed, lightning, torch, trainer, trl  # noqa: F401
