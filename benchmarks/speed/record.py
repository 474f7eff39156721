"""Stores figures with the hardware, the versions and the source that gave them."""

import json
import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from ..source import fingerprint

SPEED = Path(__file__).parent
RESULTS = SPEED / "results"
PACKAGE = SPEED.parents[1] / "sps_triton"
OLDER = " (from an older source)"
PACKAGES = ("torch", "triton", "numba", "transformers", "accelerate", "deepspeed", "prodigyopt", "momo-opt")
PACKAGES += ("flashoptim", "torchao", "bitsandbytes")


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads"


def provenance(device: torch.device, *paths: Path) -> dict[str, Any]:
    """What gave a result. `paths` hold the source that decided it, besides the package."""
    versions = {}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return {
        "hardware": hardware(device),
        "python": platform.python_version(),
        "versions": versions,
        "source": fingerprint(PACKAGE, *paths),
    }


def title(result: dict[str, Any]) -> str:
    """The hardware of a saved result, and whether the source has changed since."""
    return result["hardware"] + ("" if result.get("source") == fingerprint(PACKAGE, SPEED) else OLDER)


def save(folder: Path, kind: str, device: torch.device, rows: list[dict[str, Any]], **more: Any) -> Path:
    """Write `KIND-HARDWARE.json`, one row to a line."""
    head = {**provenance(device, SPEED), **more}
    rounded = [{k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in row.items()} for row in rows]
    lines = ",\n".join(map(json.dumps, rounded))
    path = folder / f"{kind}-{re.sub('[^a-z0-9]+', '-', hardware(device).lower())}.json"
    folder.mkdir(parents=True, exist_ok=True)
    # It is written again after each case, and a cut must leave it whole.
    new = path.with_suffix(".new")
    new.write_text(f'{json.dumps(head)[:-1]}, "rows": [\n{lines}\n]}}\n')
    return new.replace(path)
