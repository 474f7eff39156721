"""Tiny language models and data, and the plain loop that every Hugging Face host is compared with."""

import copy
from functools import cache

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from sps_triton import SPSAdam, stats

VOCABULARY = 48
# A step has 8 examples, so each epoch ends with a short one.
EXAMPLES, GLOBAL_BATCH, EPOCHS = 20, 8, 2
# With a smaller eps, Adam gives whole steps to gradients that are nothing but rounding.
OPTIONS = {"warmup_steps": 2, "backend": "torch", "eps": 1e-3}


def model(kind="llama", seed=0, **changes):
    import transformers as t

    torch.manual_seed(seed)
    shared = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, **changes}
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    if kind == "gpt2":
        still = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        return t.GPT2LMHeadModel(
            t.GPT2Config(n_embd=16, n_layer=2, n_head=2, n_positions=32, **still, **shared)
        )
    if kind == "t5":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
        return t.T5ForConditionalGeneration(t.T5Config(decoder_start_token_id=0, **sizes, **shared))
    if kind == "gemma2":
        return t.Gemma2ForCausalLM(t.Gemma2Config(head_dim=8, num_key_value_heads=2, **sizes, **shared))
    if kind == "classifier":
        return t.LlamaForSequenceClassification(t.LlamaConfig(num_labels=3, **sizes, **shared))
    return t.LlamaForCausalLM(t.LlamaConfig(**{**sizes, **shared}))


def rows(count=EXAMPLES):
    """Examples of uneven lengths, whose labels leave out a prompt of uneven length."""
    generator = torch.Generator().manual_seed(1)
    result = []
    for i in range(count):
        ids = (2 + (VOCABULARY - 2) * torch.rand(5 + i * 7 % 9, generator=generator) ** 4).long().tolist()
        prompt = 1 + i % 3
        result.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return result


def collate(examples):
    """Pads on the right, and stacks any other column."""
    batch = {name: [torch.as_tensor(example[name]) for example in examples] for name in examples[0]}
    batch["attention_mask"] = [torch.ones_like(ids) for ids in batch["input_ids"]]
    return {name: pad_sequence(values, True, -100 * (name == "labels")) for name, values in batch.items()}


@cache
def _taught(kind):
    taught, batch = model(kind, seed=1), collate(rows())
    optimizer = torch.optim.Adam(taught.parameters(), lr=0.02)
    for _ in range(8):
        taught(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return taught.eval()


def teacher(kind="llama"):
    """A model whose loss is well below a new one's, and differs from batch to batch."""
    return copy.deepcopy(_taught(kind))


def summed_loss(network, batch, smoothing=0.0):
    """The sum of the token losses and their number, from the logits alone."""
    labels = batch["labels"]
    if network.config.is_encoder_decoder:
        logits = network(**batch).logits
    else:
        logits = network(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        logits, labels = logits[:, :-1], labels[:, 1:]
    total = functional.cross_entropy(
        logits.flatten(0, 1).float(), labels.flatten(), reduction="sum", label_smoothing=smoothing
    )
    return total, (labels != -100).sum()


def token_mean(network, examples, smoothing=0.0):
    total, count = summed_loss(network, collate(examples), smoothing)
    return total / count


def mean_of_means(size):
    """The loss of a host that averages each micro-batch of `size` examples on its own."""

    def loss(network, examples):
        means = [token_mean(network, examples[i : i + size]) for i in range(0, len(examples), size)]
        return sum(means) / len(means)

    return loss


def plain_loop(
    network,
    taught=None,
    loss=token_mean,
    groups=None,
    rule=SPSAdam,
    schedule=None,
    examples=EXAMPLES,
    **options,
):
    """Two epochs in one process with no host, by default under the Trainer's linear decay."""
    data = rows()
    windows = [data[i : i + GLOBAL_BATCH] for i in range(0, examples, GLOBAL_BATCH)] * EPOCHS
    start = weights(network)
    optimizer = rule(groups or network.parameters(), **{**options_of(rule), **options})
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule or (lambda t: 1 - t / len(windows)))
    history = []
    for window in windows:
        with torch.no_grad():
            target = None if taught is None else loss(taught, window)
        value = loss(network, window)
        value.backward()
        optimizer.step(loss=value, target=target)
        scheduler.step()
        optimizer.zero_grad()
        history.append(stats(optimizer))
    return {"start": start, "weights": weights(network), "history": history}


def options_of(rule):
    return {name: value for name, value in OPTIONS.items() if name != "eps" or rule is SPSAdam}


def weights(network):
    whole = {n: p.full_tensor() if hasattr(p, "full_tensor") else p for n, p in network.named_parameters()}
    wrappers = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod", "module")
    return {
        ".".join(part for part in name.split(".") if part not in wrappers): p.detach().float().cpu().clone()
        for name, p in whole.items()
    }


def assert_same_run(run, expected, tolerance=2e-4):
    """The weights agree relative to how far they moved, and so does each step's target and size."""
    assert run["weights"].keys() == expected["weights"].keys()
    flat = [
        torch.cat([w[name].flatten() for name in expected["start"]])
        for w in (run["weights"], expected["weights"], expected["start"])
    ]
    moved = (flat[1] - flat[2]).norm()
    assert moved > 0.01
    for name in ("target", "gap", "grad_norm", "step_size"):
        found, wanted = ([step[name] for step in side["history"]] for side in (run, expected))
        torch.testing.assert_close(
            found,
            wanted,
            rtol=tolerance,
            atol=tolerance * max(map(abs, wanted)),
            msg=f"{name}: {found} != {wanted}",
        )
    assert (flat[0] - flat[1]).norm() <= tolerance * moved


def assert_identical(run, other):
    assert run["weights"].keys() == other["weights"].keys()
    assert all(torch.equal(value, other["weights"][name]) for name, value in run["weights"].items())


def lora_config():
    from peft import LoraConfig

    return LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")


def with_lora(network):
    from peft import get_peft_model

    torch.manual_seed(2)
    return get_peft_model(network, lora_config())


def tokenizer(stem="word"):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["<pad>", "<end>", *(f"{stem}{i}" for i in range(2, VOCABULARY))]
    inner = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<end>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", bos_token="<end>", eos_token="<end>"
    )
