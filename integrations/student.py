"""The small model that train_trainer.py and train_accelerate.py train. Put yours here."""

from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerBase


def new_student(teacher: str, context: int) -> tuple[GPT2LMHeadModel, PreTrainedTokenizerBase]:
    """An untrained GPT with the teacher's tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(teacher)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    config = GPT2Config(vocab_size=len(tokenizer), n_positions=context, n_embd=64, n_layer=2, n_head=4, **ids)
    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    return model, tokenizer
