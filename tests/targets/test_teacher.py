import copy
import json
import pickle

import pytest
import torch

from sps_triton import Column, SPSAdam, Teacher
from sps_triton.targets import from_config
from sps_triton.targets.teachers import losses
from sps_triton.targets.vocabulary import Vocabulary
from tests import language

BATCH = language.collate(language.rows(6))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "t5"])
def test_the_loss_is_the_models_own_in_either_scale(kind, monkeypatch):
    monkeypatch.setattr(losses, "CHUNK", 7 * language.VOCABULARY)
    network = language.model(kind, **({"final_logit_softcapping": 0.05} if kind == "gemma2" else {}))
    total, count = (value.item() for value in language.summed_loss(network, BATCH))
    teacher = Teacher(network)
    assert teacher.loss(BATCH).item() == pytest.approx(total / count, 1e-6)
    assert teacher.loss({**BATCH, "num_items_in_batch": 100}).item() == pytest.approx(total / 100, 1e-6)
    assert not teacher.loss(BATCH).requires_grad
    assert network(**BATCH).logits.shape[:2] == BATCH["labels"].shape


def test_logits_are_made_in_chunks(monkeypatch):
    monkeypatch.setattr(losses, "CHUNK", 7 * language.VOCABULARY)
    sizes, linear = [], torch.nn.functional.linear

    def recording(inputs, weight, bias):
        sizes.append(inputs.shape[:-1].numel() * (len(weight) == language.VOCABULARY))
        return linear(inputs, weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", recording)
    Teacher(language.model()).loss(BATCH)
    assert (max(sizes), sum(sizes)) == (7, 1 + BATCH["labels"].numel())


def test_a_classifier_teaches_with_its_own_loss_and_a_language_model_cannot():
    network, batch = language.model("classifier"), {**BATCH, "labels": torch.arange(6) % 3}
    assert Teacher(network).loss(batch) == network(**batch).loss
    with pytest.raises(ValueError, match="is a language model"):
        Teacher(language.model()).loss(batch)


def test_the_routers_loss_of_a_mixture_stays_out():
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = MixtralConfig(
        vocab_size=48, num_key_value_heads=2, output_router_logits=True, router_aux_loss_coef=1.0, **sizes
    )
    network = MixtralForCausalLM(config).eval()
    plain = language.token_mean(network, language.rows(6)).item()
    assert network(**BATCH).loss > plain + 0.5
    assert Teacher(network).loss(BATCH).item() == pytest.approx(plain, 1e-6)


def test_dropout_is_off_and_the_random_stream_is_left_alone(tmp_path):
    language.model(attention_dropout=0.5).save_pretrained(tmp_path)
    before = torch.get_rng_state()
    teacher = Teacher(tmp_path)
    first = teacher.loss(BATCH)
    teacher.model.train()
    assert teacher.loss(BATCH) == first
    assert torch.equal(torch.get_rng_state(), before)


def test_a_name_never_runs_the_code_that_came_with_it(tmp_path):
    language.teacher().save_pretrained(tmp_path)
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((tmp_path / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    config["attn_implementation"] = "not-an-attention"
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert from_config({"teacher": str(tmp_path)}).loss(BATCH) == Teacher(language.teacher()).loss(BATCH)
    (tmp_path / "config.json").write_text(json.dumps({**config, "model_type": "custom"}))
    with pytest.raises(ValueError, match="needs its own code"):
        from_config({"teacher": str(tmp_path)}).loss(BATCH)
    assert not (tmp_path / "ran").exists()


def test_pickled_weights_run_no_code(tmp_path):
    class Code:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    network = language.model()
    network.config.save_pretrained(tmp_path)
    torch.save({**network.state_dict(), "code": Code()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(pickle.UnpicklingError):
        Teacher(tmp_path, weights_only=False).loss(BATCH)
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_that_lacks_weights_is_refused(tmp_path):
    language.model().model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no trained lm_head"):
        Teacher(tmp_path).loss(BATCH)


def test_an_added_padding_token_is_fine_and_an_unknown_token_is_not():
    teacher = Teacher(language.teacher())
    padded = {**BATCH, "input_ids": BATCH["input_ids"].masked_fill(BATCH["attention_mask"] == 0, 48)}
    assert teacher.loss(padded) == teacher.loss(BATCH)
    with pytest.raises(ValueError, match="holds token 48"):
        teacher.loss({**padded, "attention_mask": None})


def test_what_a_teacher_cannot_read_is_named():
    teacher, long = Teacher(language.model("gpt2")), torch.ones(1, 33, dtype=torch.long)
    with pytest.raises(ValueError, match="reads at most 32"):
        teacher.loss({"input_ids": long, "labels": long})
    with pytest.raises(ValueError, match="without labels"):
        teacher.loss({"input_ids": BATCH["input_ids"]})
    with pytest.raises(ValueError, match="inputs_embeds"):
        teacher.loss({**BATCH, "inputs_embeds": torch.zeros(1)})
    with pytest.raises(ValueError, match="predicts the next token"):
        teacher.loss(BATCH, Vocabulary.of(language.model("t5")))


def test_sizes_stand_in_for_tokenizers():
    for one, other in [(50257, 50304), (50257, 51200), (151936, 152064), (32000, 32001), (65, 128)]:
        Vocabulary(one).require_same(Vocabulary(other), "it")
    for one, other in [(32000, 50257), (65, 50257), (128256, 151936)]:
        with pytest.raises(ValueError, match="another tokenizer"):
            Vocabulary(one).require_same(Vocabulary(other), "it")


def test_added_tokens_do_not_make_another_tokenizer():
    extended = language.tokenizer()
    extended.add_special_tokens({"pad_token": "<new>"})
    plain, other = (Vocabulary.of_tokenizer(language.tokenizer(stem)) for stem in ("word", "other"))
    assert plain.fingerprint == Vocabulary.of_tokenizer(extended).fingerprint != other.fingerprint


def test_a_copy_of_the_optimizer_holds_the_name_alone(tmp_path):
    language.teacher().save_pretrained(tmp_path)
    optimizer = SPSAdam([torch.zeros(1, requires_grad=True)], target=Teacher(tmp_path))
    loss = optimizer.target.loss(BATCH)
    assert len(pickle.dumps(optimizer)) < 3000
    assert copy.deepcopy(optimizer).target.loss(BATCH) == loss


def test_a_configs_target():
    assert from_config(0.5) == 0.5
    assert isinstance(column := from_config({"column": "größe"}), Column) and column.name == "größe"
    for value in ({}, {"teachr": "gpt2"}, {"teacher": 1}, {"teacher": "gpt2", "trust_remote_code": True}):
        with pytest.raises(ValueError, match="is not valid"):
            from_config(value)
