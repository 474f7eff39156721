"""What the parts of the Trainer's adapter share."""

from ..patching import Host

HOST = Host("transformers", "5.17 to 5.27")
