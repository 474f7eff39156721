"""What the parts of the Trainer's adapter share."""

from .. import patching
from ..registry import Host

HOST = patching.Host("transformers")
TRAINER = Host("transformers")
