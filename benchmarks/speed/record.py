"""Stores figures with the hardware and the versions that gave them."""

import json
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

RESULTS = Path(__file__).parent / "results"
PACKAGES = ("torch", "triton", "numba", "transformers", "accelerate", "deepspeed", "prodigyopt", "momo-opt")


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads"


def save(folder: Path, kind: str, device: torch.device, rows: list[dict[str, Any]], **more: Any) -> Path:
    """Write `KIND-HARDWARE.json`, one row to a line."""
    installed = {each.name.replace("_", "-"): each.version for each in metadata.distributions()}
    versions = {name: installed[name] for name in PACKAGES if name in installed}
    head = {"hardware": hardware(device), "python": platform.python_version(), "versions": versions, **more}
    rounded = [{k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in row.items()} for row in rows]
    lines = ",\n".join(map(json.dumps, rounded))
    path = folder / f"{kind}-{re.sub('[^a-z0-9]+', '-', hardware(device).lower())}.json"
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{json.dumps(head)[:-1]}, "rows": [\n{lines}\n]}}\n')
    return path
