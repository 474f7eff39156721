"""TRL's trainers and PEFT."""

import pytest
from datasets import Dataset

from sps_triton import Column, SPSAdam, Teacher, score
from tests import language
from tests.hosts import hosts
from tests.language import assert_same_run

trl = pytest.importorskip("trl")
pytestmark = pytest.mark.usefixtures("hosts_on_the_cpu")


def sft(target, make=None, args=None, network=None, **given):
    data, target = hosts.data_and_target(target)
    network = network or language.model()
    return (make or trl.SFTTrainer)(
        model=network,
        args=hosts.arguments(trl.SFTConfig, bf16=False, **(args or {})),
        processing_class=language.tokenizer(),
        optimizers=(SPSAdam(network.parameters(), target=target, **language.OPTIONS), None),
        **{"train_dataset": Dataset.from_list(list(data)), **given},
    )


@pytest.mark.parametrize("target", hosts.TARGETS)
def test_default_settings_match_the_plain_loop(target):
    assert_same_run(hosts.train(sft(target)), hosts.expected(target))


def test_the_teacher_stays_out_of_trls_metrics():
    with_teacher, without = (hosts.train(sft(target))["history"][0] for target in ("teacher", "zero"))
    for name in ("entropy", "mean_token_accuracy", "num_tokens"):
        assert with_teacher[name] == without[name]


def test_label_smoothing_and_a_subclass():
    class Doubling(trl.SFTTrainer):
        def compute_loss(self, *args, **kwargs):
            return 2 * super().compute_loss(*args, **kwargs)

    run = hosts.train(sft("teacher", Doubling, {"label_smoothing_factor": 0.2}))
    assert_same_run(run, hosts.expected("teacher", loss=lambda *given: 2 * language.token_mean(*given, 0.2)))


def test_a_loss_without_a_teachers_counterpart_is_refused():
    with pytest.raises(ValueError, match="not the model's own cross-entropy"):
        sft("teacher", args={"loss_type": "dft"}).train()


@pytest.mark.parametrize("target", ["teacher", "column"])
def test_lora_under_the_stock_trainer(target):
    run = hosts.train(hosts.trainer(target, network=language.with_lora(language.model())))
    assert_same_run(run, language.plain_loop(language.with_lora(language.model()), language.teacher()))


def test_adapters_that_peft_config_adds_after_the_optimizer_was_made_are_trained():
    made = sft("teacher", peft_config=language.lora_config())
    twin = language.with_lora(language.model())
    twin.load_state_dict(made.model.state_dict())
    assert_same_run(hosts.train(made), language.plain_loop(twin, language.teacher()))


def test_adapters_are_trained_also_when_older_weights_train_beside_them():
    config = language.lora_config()
    config.bias = "all"
    made = sft("zero", network=language.model(attention_bias=True), peft_config=config)
    before = language.weights(made.model)
    after = hosts.train(made)["weights"]
    moved = {name for name in before if not before[name].equal(after[name])}
    assert moved == {name for name in before if "lora_" in name or name.endswith("bias")}


def test_packing_works_before_scoring_and_is_refused_after():
    packing = {"packing": True, "max_length": 24, "num_train_epochs": 30}
    live = sft("teacher", args=packing)
    assert len(live.train_dataset) < language.EXAMPLES / 2
    scored = score(live.train_dataset, language.teacher())
    expected = {**hosts.train(live), "start": language.weights(language.model())}
    packed = {**packing, "dataset_kwargs": {"skip_prepare_dataset": True}}
    assert_same_run(hosts.train(sft(Column(), args=packed, train_dataset=scored)), expected)
    with pytest.raises(ValueError, match="after any packing"):
        sft("column", args=packing).train()


def test_a_teacher_whose_tokenizer_has_other_words_is_refused(tmp_path):
    language.teacher().save_pretrained(tmp_path)
    language.tokenizer("other").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="same ids stand for other tokens"):
        sft(Teacher(tmp_path)).train()
    scored = score(Dataset.from_list(language.rows()), tmp_path)
    with pytest.raises(ValueError, match="same ids stand for other tokens"):
        sft(Column(), train_dataset=scored).train()


def test_the_stock_grpo_trainer_learns_from_its_own_loss():
    """The reward is the share of even tokens, in answers of uneven lengths."""

    def even(completion_ids, **_):
        return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]

    network = language.model()
    options = {"num_generations": 8, "max_completion_length": 4, "max_steps": 150, "logging_steps": 10}
    options |= {"per_device_train_batch_size": 32, "gradient_accumulation_steps": 1, "bf16": False}
    trainer = trl.GRPOTrainer(
        model=network,
        reward_funcs=even,
        args=hosts.arguments(trl.GRPOConfig, gradient_checkpointing=False, **options),
        train_dataset=Dataset.from_dict({"prompt": [f"word{i}" for i in range(2, 34)]}),
        processing_class=language.tokenizer(),
        optimizers=(SPSAdam(network.parameters()), None),
    )
    trainer.train()
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    assert rewards[0] < 0.6 < 0.95 < rewards[-1]


def test_the_stock_distillation_trainer_nears_its_teacher_whatever_the_accumulation():
    """Greedy answers make the two runs' batches the same."""

    def distilled(size):
        options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size}
        options |= {"max_completion_length": 3, "top_k": 1, "max_steps": 20, "bf16": False}
        named = {"optim": "sps_adam", "optim_args": language.OPTIONS, "gradient_checkpointing": False}
        return hosts.train(
            trl.DistillationTrainer(
                language.model(),
                language.teacher(),
                hosts.arguments(trl.DistillationConfig, shuffle_dataset=False, **options, **named),
                train_dataset=Dataset.from_dict({"prompt": [f"word{i}" for i in range(2, 10)]}),
                processing_class=language.tokenizer(),
            )
        )

    whole = distilled(8)
    assert whole["history"][-1]["gap"] < whole["history"][0]["gap"] / 4
    assert_same_run(distilled(2), {**whole, "start": language.weights(language.model())}, 2e-3)
