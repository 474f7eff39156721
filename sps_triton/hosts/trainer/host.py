"""What the parts of the Trainer's adapter share."""

from ..patching import Host

HOST = Host("transformers")
