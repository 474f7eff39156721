"""The byte GPTs on which the default is set against swept AdamW."""

from dataclasses import dataclass, replace
from typing import Literal, Self


@dataclass(frozen=True, kw_only=True)
class Task:
    width: int = 768
    layers: int = 12
    length: int = 256
    batch: int = 64
    steps: int = 400
    weight_decay: float = 0.0
    text: Literal["code", "prose"] = "code"
    base: Self | None = None
    """The task whose model this one fine-tunes. AdamW trains it, at its `rate`."""
    lora_rank: int = 0
    llama: bool = False
    seed: int = 0
    rate: float = 8e-4
    """Where AdamW's sweep starts."""
    warmup_steps: int = 100
    """AdamW's and Muon's."""

    def toy(self) -> Self:
        return replace(
            self,
            width=self.width // 32,
            layers=1,
            length=8,
            steps=4,
            rate=32 * self.rate,
            warmup_steps=1,
            base=self.base and self.base.toy(),
        )


BASE = Task()
SMALL_BATCH = Task(batch=16, rate=4e-4)
FINE_TUNE = Task(base=BASE, text="prose", batch=16, steps=200, rate=2e-4, warmup_steps=20)

# docs/gpu.md works out the time of each.
STAGES = {
    "size": {
        "12 × 768": BASE,
        "a quarter of the batch": SMALL_BATCH,
        "full fine-tune": FINE_TUNE,
        "LoRA fine-tune": replace(FINE_TUNE, lora_rank=8, rate=3.2e-3),
    },
    "widths": {
        f"width {width}": replace(SMALL_BATCH, width=width, rate=rate)
        for width, rate in {1536: 2e-4, 256: 1.6e-3, 512: 8e-4}.items()
    },
    "long": {"2,000 steps with decay": replace(SMALL_BATCH, steps=2000, weight_decay=0.1, warmup_steps=200)},
    "large-batch": {"four times the batch": Task(batch=256, steps=250, warmup_steps=60)},
}
# These run SPSMuon and swept Muon. AdamW's runs of the same tasks are the other stages'.
MUON_STAGES = {f"muon-{stage}": tasks for stage, tasks in STAGES.items()}
STAGES |= MUON_STAGES
