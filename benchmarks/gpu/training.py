"""One training run, in a worker's process."""

import gc
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

import sps_triton

from .journal import Row
from .tasks import Task

ADAMW = "AdamW"
HELD_OUT = 512
# Rows in one forward pass. At width 768 their activations take about 7 GB.
MICRO_BATCH = 64
HEAD_WIDTH = 64


@dataclass(frozen=True)
class Run:
    task: Task
    optimizer: str
    lr: float


def _rows(task: Task, text: Path) -> Tensor:
    """The held-out rows, and then those of every step. No part of the text comes twice."""
    rows = torch.from_numpy(numpy.fromfile(text, numpy.uint8)).unfold(0, task.length, task.length)
    count = HELD_OUT + task.steps * task.batch
    if len(rows) < count:
        raise ValueError(f"This task needs {count * task.length:,} bytes of {task.text}: pack a longer text.")
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:count]].long()


def _model(task: Task, weights: Path) -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=256,
        n_positions=task.length,
        n_embd=task.width,
        n_layer=task.layers,
        n_head=math.ceil(task.width / HEAD_WIDTH),
        activation_function="gelu_pytorch_tanh",  # GPT-2's own, in one kernel
        use_cache=False,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
        **dict.fromkeys(("bos_token_id", "eos_token_id")),
    )
    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    if task.base:
        model.load_state_dict(torch.load(weights))
    if task.lora_rank:
        from peft import LoraConfig, get_peft_model

        adapted = ["c_attn", "c_fc", "c_proj"]
        lora = LoraConfig(r=task.lora_rank, target_modules=adapted, fan_in_fan_out=True)
        return get_peft_model(model, lora)
    return model


def _optimizer(run: Run, params: list[nn.Parameter]) -> tuple[torch.optim.Optimizer, LambdaLR]:
    """Both decay linearly. AdamW has a warm-up first, where ours has its own."""
    steps, warmup = run.task.steps, run.task.warmup_steps
    matrices = {"params": [p for p in params if p.ndim > 1], "weight_decay": run.task.weight_decay}
    vectors = {"params": [p for p in params if p.ndim == 1], "weight_decay": 0.0}
    groups = [group for group in (matrices, vectors) if group["params"]]
    if run.optimizer == ADAMW:
        adamw = torch.optim.AdamW(groups, run.lr, betas=(0.9, 0.95), fused=True)
        return adamw, LambdaLR(adamw, lambda t: min((t + 1) / warmup, (steps - t) / (steps - warmup)))
    ours = getattr(sps_triton, run.optimizer)(groups, run.lr)
    return ours, LambdaLR(ours, lambda t: 1 - t / steps)


def _losses(model: nn.Module, rows: Tensor) -> Iterator[Tensor]:
    """The micro-batches' shares of the mean loss."""
    for part in rows.split(MICRO_BATCH):
        with torch.autocast(rows.device.type, torch.bfloat16):
            loss = model(part, labels=part).loss
        yield loss * (len(part) / len(rows))


def _step(model: nn.Module, optimizer: torch.optim.Optimizer, rows: Tensor) -> Row:
    """Take a step, and return its figures. Both norms are of the unclipped gradient."""
    is_adamw, total = isinstance(optimizer, torch.optim.AdamW), 0.0
    for loss in _losses(model, rows):
        (Tensor.backward if is_adamw else optimizer.backward)(loss)
        total += loss.detach()
    params = [p for group in optimizer.param_groups for p in group["params"]]
    l1_norm = nn.utils.get_total_norm([p.grad for p in params], 1)
    norm = nn.utils.clip_grad_norm_(params, 1.0) if is_adamw else None
    optimizer.step()
    optimizer.zero_grad()
    if is_adamw:
        figures = {
            "loss": float(total),
            "step_size": optimizer.param_groups[0]["lr"],
            "grad_norm": float(norm),
        }
    else:
        figures = sps_triton.stats(optimizer)
    return {**figures, "grad_l1_norm": float(l1_norm)}


def _train(run: Run, folder: Path, device: torch.device, keep: bool) -> Row:
    task, start = run.task, time.monotonic()
    rows = _rows(task, folder / task.text).to(device)
    with device:
        model = _model(task, folder / "base.pt")
    optimizer, scheduler = _optimizer(run, [p for p in model.parameters() if p.requires_grad])
    trace = defaultdict(list)
    for batch in rows[HELD_OUT:].split(task.batch):
        for name, value in _step(model, optimizer, batch).items():
            trace[name].append(float(f"{value:.4g}") if isinstance(value, float) else value)
        scheduler.step()
    with torch.no_grad():
        loss = float(sum(_losses(model.eval(), rows[:HELD_OUT])))
    if keep:
        torch.save(model.state_dict(), folder / "base.pt")
    seconds = round(time.monotonic() - start, 1)
    return {"validation_loss": loss if math.isfinite(loss) else math.inf, "seconds": seconds, "trace": trace}


def train(run: Run, folder: Path, device: torch.device, keep: bool = False) -> Row:
    """`folder` holds the texts by name, and the model that fine-tunes start from, which `keep` writes."""
    torch.set_num_threads(1)
    try:
        return _train(run, folder, device, keep)
    finally:
        gc.collect()  # the other workers need the memory
        torch.cuda.empty_cache()
