"""Time a step of SPSMuon beside torch's Muon with AdamW, on the weights of whole models."""

import argparse
import statistics
from pathlib import Path

import torch

from sps_triton import SPSMuon

from ..quality.models import GPT
from ..quality.muon import MuonWithAdamW
from .record import RESULTS, save
from .timing import times

# Layers, width, and whether it is a Llama.
MODELS = {
    "cuda": [(12, 768, False), (24, 2048, True), (4, 4096, True)],
    "cpu": [(4, 128, False), (4, 384, True)],
}
TURNS = 11


def measure(layers: int, width: int, llama: bool, device: torch.device) -> dict[str, object]:
    with device:
        model, loss = GPT(256, 256, width, layers, llama=llama), torch.ones(())
    params = list(model.parameters())
    for parameter in params:
        parameter.grad = 1e-5 * torch.randn_like(parameter)
    ours, theirs = SPSMuon(model, weight_decay=0.01), MuonWithAdamW([{"params": params}], 1e-4, model)
    steps = {"ms": lambda: ours.step(loss=loss), "torch_ms": theirs.step}
    for step in steps.values():
        step()
    turns = [{key: times(step, device)["ms"] for key, step in steps.items()} for _ in range(TURNS)]
    found = {key: statistics.median(turn[key] for turn in turns) for key in steps}
    return {
        "model": f"{'Llama' if llama else 'GPT'}, {layers} × {width}",
        "weights": sum(p.numel() for p in params),
        **found,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.muon", description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for the results")
    options, rows = parser.parse_args(), []
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for model in MODELS[device.type]:
        rows.append(row := measure(*model, device))
        print(f"{row['model']}: {row['ms']:.2f} ms, and torch's {row['torch_ms']:.2f} ms", flush=True)
        save(options.out, "muon", device, rows)


if __name__ == "__main__":
    main()
