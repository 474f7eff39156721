"""Train a GPT from scratch on the bytes of a text, to see what narrower state and weights do to the loss.

The stock Trainer runs SPSAdam in each precision, and its own AdamW at several learning rates.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel, set_seed

from sps_triton import SPSAdam

from .hosts import run_trainer
from .record import RESULTS, save

# The types of the weights and of the state.
PRECISIONS = {
    "fp32": (torch.float32, None),
    "bf16 state": (torch.float32, torch.bfloat16),
    "8-bit state": (torch.float32, torch.int8),
    "bf16 weights and state": (torch.bfloat16, None),
}
VALIDATION_BATCHES = 8


def gpt(**sizes: Any) -> GPT2LMHeadModel:
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return GPT2LMHeadModel(GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0, use_cache=False))


def train(
    options: argparse.Namespace, tokens: torch.Tensor, seed: int, lr: float, precision: str | None = None
) -> dict[str, Any]:
    """SPSAdam in one of `PRECISIONS`, or without one, AdamW."""
    set_seed(seed)
    sizes = {"n_layer": options.layers, "n_embd": options.width, "n_head": options.width // 64}
    model = gpt(**sizes, vocab_size=256, n_positions=options.length)
    optimizer, tuned = None, {}
    if precision:
        dtype, state_dtype = PRECISIONS[precision]
        optimizer = SPSAdam(model.to(dtype).parameters(), lr, state_dtype=state_dtype)
    else:
        tuned = {"learning_rate": lr, "warmup_steps": 100, "adam_beta2": 0.95}
    held_out = VALIDATION_BATCHES * options.batch
    run_trainer(
        model, tokens[held_out:], optimizer, seed=seed, per_device_train_batch_size=options.batch, **tuned
    )
    with torch.no_grad():
        batches = tokens[:held_out].to(model.device).split(options.batch)
        loss = statistics.mean(float(model(batch, labels=batch).loss) for batch in batches)
    name = f"SPSAdam, {precision}" if precision else "AdamW"
    row = {"optimizer": name, "lr": lr, "seed": seed, "validation_loss": loss}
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
        "steps": 400,
        "seeds": 2,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--rates", type=float, nargs="*", default=[1e-4, 2e-4, 4e-4, 8e-4], help="AdamW's")
    parser.add_argument("--multipliers", type=float, nargs="*", default=[], help="SPSAdam's lr, besides 1")
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for the results")
    options = parser.parse_args()

    text = torch.frombuffer(bytearray(options.text.read_bytes()), dtype=torch.uint8)
    count = (options.steps + VALIDATION_BATCHES) * options.batch
    if len(text) < count * options.length:
        parser.error(f"this run needs {count * options.length:,} bytes, and the text has {len(text):,}")
    rows = text.unfold(0, options.length, options.length)
    tokens = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:count]].long()

    results = [
        train(options, tokens, seed, 1.0, each) for seed in range(options.seeds) for each in PRECISIONS
    ]
    results += [train(options, tokens, 0, multiplier, "fp32") for multiplier in options.multipliers]
    results += [train(options, tokens, 0, rate) for rate in options.rates]
    run = {name: value for name, value in vars(options).items() if isinstance(value, int)}
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(f"Wrote {save(options.out, 'precision', device, results, text=options.text.name, **run)}")


if __name__ == "__main__":
    main()
