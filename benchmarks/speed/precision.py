"""Train a GPT from scratch on the bytes of a text, to see what 16-bit state and weights do to the loss.

The stock Trainer runs SPSAdam in each precision, and its own AdamW at several learning rates.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed

from sps_triton import SPSAdam

from .hosts import gpt, run_trainer
from .record import RESULTS, save

# The types of the weights and of the state.
PRECISIONS = {
    "fp32": (torch.float32, None),
    "bf16 state": (torch.float32, torch.bfloat16),
    "bf16 weights and state": (torch.bfloat16, None),
}
VALIDATION_BATCHES = 8


def train(
    options: argparse.Namespace, tokens: torch.Tensor, seed: int, variant: str | float
) -> dict[str, Any]:
    """`variant` is one of `PRECISIONS`, or AdamW's learning rate."""
    set_seed(seed)
    sizes = {"n_layer": options.layers, "n_embd": options.width, "n_head": options.width // 64}
    model = gpt(**sizes, vocab_size=256, n_positions=options.length)
    optimizer, tuned = None, {}
    if isinstance(variant, str):
        dtype, state_dtype = PRECISIONS[variant]
        optimizer = SPSAdam(model.to(dtype).parameters(), state_dtype=state_dtype)
    else:
        tuned = {"learning_rate": variant, "warmup_steps": 100, "adam_beta2": 0.95}
    held_out = VALIDATION_BATCHES * options.batch
    arguments = {"seed": seed, "per_device_train_batch_size": options.batch, **tuned}
    _, seconds = run_trainer(model, tokens[held_out:], optimizer, **arguments)
    with torch.no_grad():
        batches = tokens[:held_out].to(model.device).split(options.batch)
        loss = statistics.mean(float(model(batch, labels=batch).loss) for batch in batches)
    name = f"SPSAdam, {variant}" if optimizer else f"AdamW, lr {variant:g}"
    row = {
        "optimizer": name,
        "seed": seed,
        "validation_loss": loss,
        "step_ms": 1e3 * statistics.median(seconds),
    }
    print(row, flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.precision", description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="long enough that no part is seen twice")
    for name, default in {
        "layers": 12,
        "width": 768,
        "length": 256,
        "batch": 64,
        "steps": 500,
        "seeds": 3,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--rates", type=float, nargs="*", default=[2e-4, 4e-4, 8e-4, 1.6e-3], help="AdamW's")
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for the results")
    options = parser.parse_args()

    text = torch.frombuffer(bytearray(options.text.read_bytes()), dtype=torch.uint8)
    count = (options.steps + VALIDATION_BATCHES) * options.batch
    if len(text) < count * options.length:
        parser.error(f"this run needs {count * options.length:,} bytes, and the text has {len(text):,}")
    rows = text.unfold(0, options.length, options.length)
    tokens = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:count]].long()

    results = [train(options, tokens, seed, each) for seed in range(options.seeds) for each in PRECISIONS]
    results += [train(options, tokens, 0, rate) for rate in options.rates]
    run = {name: value for name, value in vars(options).items() if isinstance(value, int)}
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(f"Wrote {save(options.out, 'precision', device, results, text=options.text.name, **run)}")


if __name__ == "__main__":
    main()
