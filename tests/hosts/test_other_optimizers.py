"""Importing sps_triton changes nothing for AdamW."""

import subprocess
import sys

from tests.launch import environment

# One interpreter trains before and after the import. The other imports sps_triton first.
SCRIPT = """
import hashlib, sys, tempfile, torch

if sys.argv[1] == "first":
    import sps_triton
    assert not {"transformers", "accelerate", "datasets", "deepspeed"} & sys.modules.keys()
import transformers as t

def run():
    torch.manual_seed(0)
    model = t.GPT2LMHeadModel(t.GPT2Config(n_embd=8, n_layer=1, n_head=1, n_positions=8, vocab_size=16))
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (12, 8))]
    with tempfile.TemporaryDirectory() as folder:
        args = t.TrainingArguments(
            folder, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_grad_norm=0.1,
            weight_decay=0.1, logging_steps=1, lr_scheduler_type="cosine_with_min_lr",
            lr_scheduler_kwargs={"min_lr": 1e-5}, report_to=[], use_cpu=True,
        )
        trainer = t.Trainer(model, args, train_dataset=data)
        trainer.train()
    weights = torch.cat([p.detach().flatten() for p in model.parameters()]).numpy().tobytes()
    print("RESULT", hashlib.sha256(weights + repr(trainer.state.log_history[:-1]).encode()).hexdigest())

run()
import sps_triton
assert hasattr(t.Trainer.create_scheduler, "__wrapped__")
bystander = sps_triton.SPSAdam(torch.nn.Linear(2, 2).parameters())
run()
"""


def test_an_adamw_trainer_is_bit_identical_whenever_sps_triton_is_imported():
    results = []
    for order in ("first", "last"):
        done = subprocess.run(
            [sys.executable, "-c", SCRIPT, order], env=environment(), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        results += [line for line in done.stdout.splitlines() if line.startswith("RESULT")]
    assert len(results) == 4
    assert len(set(results)) == 1
