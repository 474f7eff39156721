"""Time the Trainer's whole step, alone and over each ZeRO stage, and the `engine.step()` within it."""

import argparse
import gc
import os
import socket
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from accelerate.state import AcceleratorState, DistributedType, PartialState
from transformers import (
    PrinterCallback,
    Qwen2Config,
    Qwen2ForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from sps_triton import SPSAdam

from .contenders import BASELINE
from .record import RESULTS, save
from .timing import wait

# Layers, width, inner width, heads and vocabulary. No kernel was tuned on these shapes.
MODELS = {"tiny": (2, 64, 172, 2, 259), "14M": (6, 384, 1000, 6, 8191), "200M": (12, 896, 4864, 14, 24001)}
OPTIMIZERS = {BASELINE: None, "SPSAdam": {}, "SPSAdam, 8-bit state": {"state_dtype": torch.int8}}
ADAMW = {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True, "fused": True}}
WARM_UP = 3
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The best run counts, since a CPU may be shared.
ROUNDS = 1 if DEVICE.type == "cuda" else 4


def now() -> float:
    wait(DEVICE)
    return time.perf_counter()


class Clock(TrainerCallback):
    """The seconds of each of the Trainer's steps, and of each `engine.step()`."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.ticks: list[float] = []
        self.of_engine: list[float] = []

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        if engine := self.trainer.deepspeed:
            step = engine.step

            def timed() -> None:
                start = now()
                step()
                self.of_engine.append(now() - start)

            engine.step = timed
        self.ticks.append(now())

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.ticks.append(now())

    def steps(self) -> list[float]:
        return [end - start for start, end in pairwise(self.ticks)]


def run_trainer(
    model: torch.nn.Module, tokens: torch.Tensor, optimizer: torch.optim.Optimizer | None, **arguments: Any
) -> Clock:
    """One epoch of the stock Trainer. Without an optimizer it uses its own."""
    AcceleratorState._reset_state(True)  # Accelerate keeps one configuration for each process
    unset_hf_deepspeed_config()
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "report_to": "none"}
        on_card = DEVICE.type == "cuda"
        args = TrainingArguments(
            folder, num_train_epochs=1, bf16=on_card, dataloader_pin_memory=on_card, **quiet, **arguments
        )
        data = [{"input_ids": row, "labels": row} for row in tokens]
        trainer = Trainer(model, args, train_dataset=data, optimizers=(optimizer, None))
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(clock := Clock(trainer))
        trainer.train()
    if trainer.deepspeed:
        trainer.deepspeed.destroy()
    del clock.trainer
    return clock


def _model(size: str) -> Qwen2ForCausalLM:
    names = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size"
    sizes = dict(zip(names, MODELS[size], strict=True))
    with DEVICE:
        return Qwen2ForCausalLM(
            Qwen2Config(**sizes, num_key_value_heads=2, tie_word_embeddings=True, use_cache=False)
        )


def _start_deepspeed() -> None:
    """As one rank, on loopback."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # one rank has no use for this build
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ.update(
        MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK="0", LOCAL_RANK="0", WORLD_SIZE="1"
    )
    if DEVICE.type == "cpu":  # where Accelerate would not choose DeepSpeed
        deepspeed.init_distributed("gloo")
        PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)
        PartialState.set_device = lambda state: setattr(state, "device", DEVICE)


def compare(stage: int | None, size: str, shape: tuple[int, int, int]) -> Iterator[dict[str, Any]]:
    """`shape` is the steps of a run, the rows of a batch and their length."""
    seconds: dict[str, dict[str, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    for name, options in [*OPTIMIZERS.items()] * ROUNDS:
        model, arguments = _model(size), {"per_device_train_batch_size": shape[1]}
        if stage is not None:
            automatic = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_clipping"), "auto")
            zero = {"stage": stage, "reduce_bucket_size": 5 * 10**7 if DEVICE.type == "cuda" else 10**6}
            config = {**automatic, "bf16": {"enabled": "auto"}, "zero_optimization": zero}
            arguments["deepspeed"] = config | ({"optimizer": ADAMW} if options is None else {})
        optimizer = None if options is None else SPSAdam(model.parameters(), **options)
        clock = run_trainer(model, torch.randint(256, shape).flatten(0, 1), optimizer, **arguments)
        host = "" if stage is None else f", ZeRO-{stage}"
        seconds[f"Trainer{host}"][name].append(clock.steps())
        if clock.of_engine:
            seconds[f"engine.step(){host}"][name].append(clock.of_engine)
        del model, optimizer
        gc.collect()
    for interface, runs in seconds.items():
        ms = {name: 1e3 * min(statistics.median(run[WARM_UP:]) for run in runs[name]) for name in runs}
        print(f"{interface}:", ", ".join(f"{name} {value:.2f} ms" for name, value in ms.items()), flush=True)
        for name in ms:
            figures = {"ms": ms[name], "speedup": ms[BASELINE] / ms[name], "first_ms": 1e3 * runs[name][0][0]}
            yield {"interface": interface, "model": size, "batch": shape[1:], "optimizer": name, **figures}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.hosts", description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for the results")
    size, batch = ("200M", (8, 512)) if DEVICE.type == "cuda" else ("14M", (1, 16))
    parser.add_argument("--model", choices=MODELS, default=size)
    parser.add_argument("--steps", type=int, default=12 if ROUNDS == 1 else 8, help="of each run")
    parser.add_argument("--stages", type=int, nargs="*", default=[0, 1, 2, 3] * bool(find_spec("deepspeed")))
    options, rows = parser.parse_args(), []
    gc.freeze()  # the Trainer and DeepSpeed collect garbage as they start
    with tempfile.TemporaryDirectory() as empty:
        # The first step that needs a kernel compiles it.
        os.environ.update(TRITON_CACHE_DIR=empty, NUMBA_CACHE_DIR=empty)
        for stage in [None, *options.stages]:
            if stage is not None and not torch.distributed.is_initialized():
                _start_deepspeed()
            rows += compare(stage, options.model, (options.steps, *batch))
            path = save(options.out, "hosts", DEVICE, rows)
    gc.unfreeze()
    print(f"Wrote {path}")


if __name__ == "__main__":
    main()
