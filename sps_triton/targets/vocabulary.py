"""Whether a teacher reads the same tokens as its student."""

import json
import sys
import zlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from torch.nn import Module

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Fine-tunes rename the reserved tokens at either end of a vocabulary, and leave these alone.
_COMPARED_IDS = range(1024, 4096)
# float32 holds whole numbers up to here, and a stored column passes through float32.
EXACT = 2**24


@runtime_checkable
class Tokenizer(Protocol):
    def __len__(self) -> int: ...
    def get_vocab(self) -> dict[str, int]: ...
    def get_added_vocab(self) -> dict[str, int]: ...


@dataclass(frozen=True)
class Vocabulary:
    """Zero and None stand for what is not known."""

    size: int = 0
    fingerprint: int = 0
    causal: bool | None = None
    """Whether each position is scored on the next one's label."""

    @staticmethod
    def of(module: Module, tokenizer: object = None) -> "Vocabulary":
        """Without a `tokenizer`, the one that is stored beside the model stands in."""
        model = transformers_model(module)
        if model is None:
            return Vocabulary()
        size = getattr(model.config.get_text_config(decoder=True), "vocab_size", None) or 0
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
        if size and model.name_or_path and not isinstance(tokenizer, Tokenizer):
            tokenizer = _stored_tokenizer(model.name_or_path, size)
        fingerprint = _fingerprint(tokenizer) if isinstance(tokenizer, Tokenizer) else 0
        # A decoder that was cut out of BART or its kin is given labels that are already shifted.
        decoder_only = not (model.config.is_encoder_decoder or hasattr(model.config, "decoder_layers"))
        causal = None if model.get_output_embeddings() is None else decoder_only and model.can_generate()
        return Vocabulary(size, fingerprint, causal)

    @staticmethod
    def of_tokenizer(tokenizer: Tokenizer) -> "Vocabulary":
        return Vocabulary(len(tokenizer), _fingerprint(tokenizer))

    def require_same(self, student: "Vocabulary", teacher: str) -> None:
        """Refuse a `student` on whose batches the loss of this vocabulary's model would mean nothing."""
        if None not in (self.causal, student.causal) and self.causal != student.causal:
            raise ValueError(
                f"Only one of the student and {teacher} predicts the next token, so their losses are not "
                "comparable: choose a teacher of the student's kind."
            )
        if self.fingerprint and student.fingerprint:
            same, evidence = self.fingerprint == student.fingerprint, "the same ids stand for other tokens"
        else:
            same = not (self.size and student.size) or _merely_padded(self.size, student.size)
            evidence = f"{self.size} tokens against {student.size}"
        if not same:
            raise ValueError(
                f"The student has another tokenizer than {teacher} ({evidence}), so the teacher's loss on "
                "its batches would mean nothing: choose a teacher with the student's tokenizer, or target=0."
            )


def transformers_model(module: Module) -> "PreTrainedModel | None":
    """The outermost Transformers model in `module`, which DDP, FSDP, PEFT and the like may wrap."""
    modeling = sys.modules.get("transformers.modeling_utils")
    kind = modeling.PreTrainedModel if modeling else ()
    return next((inner for inner in module.modules() if isinstance(inner, kind)), None)


def _merely_padded(one: int, other: int) -> bool:
    small, large = sorted((one, other))
    alignment = min(large & -large, 128)
    return large - small <= max(0.025 * large, alignment - 1, 4)


def _stored_tokenizer(name: str, size: int) -> Tokenizer | None:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, TypeError, ImportError):
        return None  # many folders hold weights alone, and then the sizes are compared
    return tokenizer if _merely_padded(len(tokenizer), size) else None


def _fingerprint(tokenizer: Tokenizer) -> int:
    added = tokenizer.get_added_vocab()
    tokens = sorted((i, token) for token, i in tokenizer.get_vocab().items() if token not in added)
    compared = [pair for pair in tokens if pair[0] in _COMPARED_IDS] or tokens
    return 1 + zlib.crc32(json.dumps(compared).encode()) % (EXACT - 1) if compared else 0
