"""Where a batch's target comes from. Nothing here imports Transformers or Datasets until it is used."""

from .column import Column
from .config import from_config
from .scoring import score
from .source import LossSource
from .teacher import Teacher

__all__ = ["Column", "LossSource", "Teacher", "from_config", "score"]
