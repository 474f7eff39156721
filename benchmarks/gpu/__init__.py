"""All that only a GPU can answer, in stages that each stand alone. See docs/gpu.md."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
PACK = ROOT / "build" / "pack"
RESULTS = Path(__file__).parent / "results"
