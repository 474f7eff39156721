"""Trains a small character-level GPT under DeepSpeed, with no learning rate.

    torchrun --standalone --nproc-per-node 2 train_deepspeed.py --text book.txt --output runs/book

The loop is DeepSpeed's own. All that it takes is `import sps_triton` and the config's optimizer type.
"""

import argparse
import json
import warnings
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor
from transformers import GPT2Config, GPT2LMHeadModel

import sps_triton
from sps_triton import requeue

CONTEXT = 64
VALIDATION_BATCHES = 8


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    default_config = Path(__file__).parent / "deepspeed" / "zero2.json"
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's language reference)")
    parser.add_argument("--config", type=Path, default=default_config, help="a DeepSpeed config")
    parser.add_argument("--optimizer", help="in place of the config's type, such as SPSMuon")
    parser.add_argument("--steps", type=int, default=600, help="optimizer steps (default: %(default)s)")
    parser.add_argument("--output", type=Path, default=requeue.job_folder(), help="save and resume here")
    parser.add_argument("--save-every", type=int, default=200, help="steps (default: %(default)s)")
    parser.add_argument("--local_rank", type=int, help="set by the deepspeed launcher")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.save_every) < 1:
        parser.error("--steps and --save-every must be at least 1")
    return arguments


def read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise SystemExit(f"{path} is not UTF-8 ({error.reason} at byte {error.start}): convert it.") from None


def read_config(path: Path, steps: int) -> dict[str, Any]:
    try:
        config = json.loads(read(path))
    except json.JSONDecodeError as error:
        raise SystemExit(f"{path} is not valid JSON: {error}.") from None
    schedule = config.get("scheduler", {}).get("params", {})
    if schedule.get("total_num_steps") == "auto":
        schedule["total_num_steps"] = steps
    return config


class Corpus:
    """A text as character numbers, with its last tenth held out."""

    def __init__(self, text: str) -> None:
        if len(text) < 10 * CONTEXT:
            raise SystemExit(f"The text has {len(text)} characters: give one of at least {10 * CONTEXT}.")
        self.alphabet = sorted(set(text))
        numbers = {character: i for i, character in enumerate(self.alphabet)}
        tokens = torch.tensor([numbers[character] for character in text])
        self.training, self.validation = tokens.tensor_split([len(tokens) - len(tokens) // 10])


def batches(engine: Any, tokens: Tensor, count: int, seed: int) -> Tensor:
    """This rank's part of the global batch that `seed` draws, so a resumed run sees what it would have."""
    windows = tokens.unfold(0, CONTEXT, 1)
    shape = (dist.get_world_size(), count, engine.train_micro_batch_size_per_gpu())
    starts = torch.randint(len(windows), shape, generator=torch.Generator().manual_seed(seed))
    return windows[starts[dist.get_rank()]].to(engine.device)


def report(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def train(engine: Any, corpus: Corpus, arguments: argparse.Namespace) -> None:
    steps, output = arguments.steps, arguments.output
    if output and (output / "latest").exists():
        engine.load_checkpoint(str(output))
        report(f"resumed at step {engine.global_steps}")
    for step in range(engine.global_steps + 1, steps + 1):
        for batch in batches(engine, corpus.training, engine.gradient_accumulation_steps(), seed=step):
            engine.backward(engine(batch, labels=batch).loss)
            engine.step()

        if step % max(1, steps // 12) == 0:
            stats = sps_triton.stats(engine)
            report(f"step {step:5}/{steps}  loss {stats['loss']:.3f}  step size {stats['step_size']:.2e}")
        if output:
            leaving = step < steps and requeue.time_is_up()
            if leaving or step % arguments.save_every == 0 or step == steps:
                engine.save_checkpoint(str(output))
            if leaving:
                requeue.leave()


@torch.no_grad()
def validate(engine: Any, corpus: Corpus) -> float:
    held_out = batches(engine, corpus.validation, VALIDATION_BATCHES, seed=0)
    loss = torch.stack([engine(batch, labels=batch).loss for batch in held_out]).mean()
    dist.all_reduce(loss)
    return float(loss) / dist.get_world_size()


@torch.no_grad()
def sample(engine: Any, corpus: Corpus, length: int = 240) -> str:
    """Every rank runs this, since under ZeRO-3 each forward needs them all."""
    generator = torch.Generator().manual_seed(0)
    tokens = corpus.validation[:1]
    for _ in range(length):
        recent = tokens[None, 1 - CONTEXT :]  # the last position has no label, so it is never trained
        logits = engine(recent.to(engine.device)).logits[0, -1].float().cpu()
        tokens = torch.cat([tokens, torch.multinomial((logits / 0.7).softmax(0), 1, generator=generator)])
    return "".join(corpus.alphabet[token] for token in tokens.tolist())


def main() -> None:
    arguments = parse_arguments()
    config = read_config(arguments.config, arguments.steps)
    if arguments.optimizer:
        config.setdefault("optimizer", {})["type"] = arguments.optimizer
    corpus = Corpus(read(arguments.text) if arguments.text else "\n".join(topics.values()))

    # On CPUs DeepSpeed would first spend minutes on compiling a shared-memory all-reduce.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed")  # at DeepSpeed
    torch.manual_seed(0)
    shape = {
        "vocab_size": len(corpus.alphabet),
        "n_positions": CONTEXT,
        "n_embd": 64,
        "n_layer": 2,
        "n_head": 4,
    }
    plain = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(**shape, **plain, activation_function="gelu", use_cache=False))
    model.loss_type = "ForCausalLM"
    engine, *_ = deepspeed.initialize(model=model, config=config)
    optimizer, stage = type(engine.basic_optimizer).__name__, engine.zero_optimization_stage()
    report(f"{optimizer} under ZeRO-{stage}, on {dist.get_world_size()} × {engine.device.type}")

    train(engine, corpus, arguments)
    engine.eval()
    report(f"validation loss {validate(engine, corpus):.3f}")
    report(f"\n{sample(engine, corpus)}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
