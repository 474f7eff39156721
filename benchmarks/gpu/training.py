"""One training run, in a worker's process."""

import gc
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor, nn

import sps_triton

from ..quality import models
from ..quality.muon import MuonWithAdamW
from . import ours
from .journal import Row
from .tasks import Task

ADAMW, MUON = PEERS = "AdamW", "Muon"
HELD_OUT = 512
# Tokens in one forward pass. At 12 × 768 their activations take about 6 GB.
MICRO_BATCH = 16384


@dataclass(frozen=True)
class Run:
    task: Task
    optimizer: str
    lr: float


def _rows(task: Task, text: Path) -> Tensor:
    """The held-out rows, and then those of every step. No byte is predicted twice."""
    rows = torch.from_numpy(numpy.fromfile(text, numpy.uint8)).unfold(0, task.length + 1, task.length)
    count = HELD_OUT + task.steps * task.batch
    if len(rows) < count:
        raise ValueError(f"This task needs {count * task.length:,} bytes of {task.text}: pack a longer text.")
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(task.seed))[:count]]


def _model(task: Task, weights: Path) -> nn.Module:
    torch.manual_seed(task.seed)
    model = models.GPT(256, task.length, task.width, task.layers, llama=task.llama, tied=not task.llama)
    if task.base:
        model.load_state_dict(torch.load(weights))
    if task.lora_rank:
        models.with_lora(model, task.lora_rank)
    for block in model.blocks if model.head.weight.is_cuda else ():
        block.compile(dynamic=False)
    return model


def _optimizer(run: Run, model: nn.Module) -> Any:
    params = [p for p in model.parameters() if p.requires_grad]
    matrices = {"params": [p for p in params if p.ndim > 1], "weight_decay": run.task.weight_decay}
    vectors = {"params": [p for p in params if p.ndim == 1], "weight_decay": 0.0}
    groups = [group for group in (matrices, vectors) if group["params"]]
    if run.optimizer == ADAMW:
        return torch.optim.AdamW(groups, run.lr, betas=(0.9, 0.95), fused=True)
    if run.optimizer == MUON:
        return MuonWithAdamW(groups, run.lr, model)
    return ours.build(run.optimizer, groups, run.lr, model)


def _schedule(run: Run, step: int) -> float:
    """All decay linearly. The peers have a warm-up first, where ours have their own."""
    steps, warmup = run.task.steps, run.task.warmup_steps
    if run.optimizer in PEERS:
        return min((step + 1) / warmup, (steps - step) / (steps - warmup))
    return 1 - step / steps


def _losses(model: nn.Module, rows: Tensor) -> Iterator[Tensor]:
    """The micro-batches' shares of the mean loss."""
    for part in rows.long().split(MICRO_BATCH // (rows.shape[1] - 1)):
        with torch.autocast(rows.device.type, torch.bfloat16):
            loss = models.next_token_loss(model, part)
        yield loss * (len(part) / len(rows))


def _step(model: nn.Module, optimizer: Any, is_peer: bool, rows: Tensor) -> Row:
    """Take a step, and return its figures. Both norms are of the unclipped gradient."""
    total = 0.0
    for loss in _losses(model, rows):
        (Tensor.backward if is_peer else optimizer.backward)(loss)
        total += loss.detach()
    params = [p for group in optimizer.param_groups for p in group["params"]]
    l1_norm = nn.utils.get_total_norm([p.grad for p in params], 1)
    norm = nn.utils.clip_grad_norm_(params, 1.0) if is_peer else None
    optimizer.step()
    optimizer.zero_grad()
    if is_peer:
        rate = optimizer.param_groups[0]["lr"]
        figures = {"loss": float(total), "step_size": rate, "grad_norm": float(norm)}
    else:
        figures = sps_triton.stats(optimizer)
    return {**figures, "grad_l1_norm": float(l1_norm)}


def _train(run: Run, folder: Path, device: torch.device, keep: bool) -> Row:
    task, start = run.task, time.monotonic()
    rows = _rows(task, folder / task.text).to(device)
    with device:
        model = _model(task, folder / "base.pt")
    optimizer, trace = _optimizer(run, model), defaultdict(list)
    for step, batch in enumerate(rows[HELD_OUT:].split(task.batch)):
        for group in optimizer.param_groups:
            group["lr"] = run.lr * _schedule(run, step)
        for name, value in _step(model, optimizer, run.optimizer in PEERS, batch).items():
            trace[name].append(float(f"{value:.4g}") if isinstance(value, float) else value)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        loss = float(sum(_losses(model, rows[:HELD_OUT])))
    if keep:
        torch.save(model.state_dict(), folder / "base.pt")
    seconds = round(time.monotonic() - start, 1)
    return {"validation_loss": loss if math.isfinite(loss) else math.inf, "seconds": seconds, "trace": trace}


def train(run: Run, folder: Path, device: torch.device, keep: bool = False) -> Row:
    """`folder` holds the texts by name, and the model that fine-tunes start from, which `keep` writes."""
    torch.set_num_threads(1)
    try:
        with torch._dynamo.config.patch(recompile_limit=64):  # a worker compiles the block for each task
            return _train(run, folder, device, keep)
    finally:
        gc.collect()  # the other workers need the memory
        torch.cuda.empty_cache()
