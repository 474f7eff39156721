"""Time a step through the Trainer and through DeepSpeed's engine, beside fused AdamW with clipping."""

import argparse
import gc
import os
import socket
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import sps_triton

from .contenders import BASELINE
from .record import RESULTS, save
from .timing import wait

MODELS = {
    "tiny": {"n_layer": 2, "n_embd": 64, "n_head": 2, "vocab_size": 256},
    "6 layers of 384": {"n_layer": 6, "n_embd": 384, "n_head": 6, "vocab_size": 8192},
    "gpt2": {},
}
OPTIMIZERS = (BASELINE, "SPSAdam", "SPS")
ROUNDS = 3
WARM_UP = 2


def gpt(**sizes: Any) -> GPT2LMHeadModel:
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return GPT2LMHeadModel(GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0, use_cache=False))


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ticks: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.ticks.append(time.perf_counter())

    def steps(self) -> list[float]:
        return [end - start for start, end in pairwise(self.ticks)]


def run_trainer(
    model: GPT2LMHeadModel, tokens: torch.Tensor, optimizer: torch.optim.Optimizer | None, **arguments: Any
) -> list[float]:
    """One epoch of the stock Trainer, and the seconds of each step. Without an optimizer it uses its own."""
    clock = Clock()
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "report_to": "none"}
        on_card = torch.cuda.is_available()
        args = TrainingArguments(
            folder, num_train_epochs=1, bf16=on_card, dataloader_pin_memory=on_card, **quiet, **arguments
        )
        data = [{"input_ids": row, "labels": row} for row in tokens]
        trainer = Trainer(model, args, train_dataset=data, optimizers=(optimizer, None), callbacks=[clock])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return clock.steps()


def through_trainer(model: GPT2LMHeadModel, name: str, tokens: torch.Tensor) -> list[float]:
    """The whole step: forward, backward and optimizer."""
    optimizer = None if name == BASELINE else getattr(sps_triton, name)(model.parameters())
    return run_trainer(model, tokens.flatten(0, 1), optimizer, per_device_train_batch_size=tokens.shape[1])


def through_engine(model: GPT2LMHeadModel, name: str, tokens: torch.Tensor, stage: int) -> list[float]:
    """`engine.step()` alone."""
    import deepspeed

    if not torch.distributed.is_initialized():
        _start_deepspeed()
    adamw = {"type": "AdamW", "params": {"lr": 1e-4, "torch_adam": True, "fused": True}}
    config = {
        "train_batch_size": tokens.shape[1],
        "optimizer": adamw if name == BASELINE else {"type": name},
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**7},
    }
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    seconds = []
    for batch in tokens.to(engine.device):
        engine.backward(engine(batch, labels=batch).loss)
        wait(engine.device)
        start = time.perf_counter()
        engine.step()
        wait(engine.device)
        seconds.append(time.perf_counter() - start)
    engine.destroy()
    return seconds


def _start_deepspeed() -> None:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # one rank has no use for this build
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ.update(
        MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK="0", LOCAL_RANK="0", WORLD_SIZE="1"
    )


def compare(interface: str, run: Callable[..., list[float]], size: str, shape: tuple[int, ...]) -> list[dict]:
    """`shape` is the steps of a run, the rows of a batch and their length."""
    seconds = defaultdict(list)
    for _ in range(ROUNDS):
        for name in OPTIMIZERS:
            seconds[name] += run(gpt(**MODELS[size]), name, torch.randint(256, shape))[WARM_UP:]
            gc.collect()
    ms = {name: 1e3 * statistics.median(values) for name, values in seconds.items()}
    print(
        f"{interface}, {size}:", ", ".join(f"{name} {value:.2f} ms" for name, value in ms.items()), flush=True
    )
    case = {"interface": interface, "model": size, "batch": shape[1:]}
    return [{**case, "optimizer": name, "ms": ms[name], "speedup": ms[BASELINE] / ms[name]} for name in ms]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.hosts", description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for the results")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    larger, batch = ("gpt2", (8, 512)) if device.type == "cuda" else ("6 layers of 384", (1, 16))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["tiny", larger])
    parser.add_argument("--steps", type=int, help="of each run: 40, or 7 for a larger model on the CPU")
    options = parser.parse_args()
    interfaces = {"Trainer": through_trainer}
    if find_spec("deepspeed"):
        interfaces |= {f"engine.step(), ZeRO-{n}": partial(through_engine, stage=n) for n in (2, 3)}
    rows = []
    for interface, run in interfaces.items():
        for size in options.models:
            steps = options.steps or (40 if size == "tiny" or device.type == "cuda" else 7)
            rows += compare(interface, run, size, (steps, *batch))
            path = save(options.out, "hosts", device, rows)
    print(f"Wrote {path}")


if __name__ == "__main__":
    main()
