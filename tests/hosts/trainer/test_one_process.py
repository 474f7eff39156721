"""The stock Trainer in one process, against the plain loop."""

import copy

import pytest
import torch
import transformers
from transformers import Trainer

import sps_triton
from sps_triton import SPS, SPSIMA, Column, SPSAdam, Teacher
from sps_triton.hosts.trainer import use_optimizer
from tests import language
from tests.hosts import hosts
from tests.language import OPTIONS, assert_identical, assert_same_run

pytestmark = pytest.mark.usefixtures("hosts_on_the_cpu")


@pytest.mark.parametrize("target", hosts.TARGETS)
def test_default_settings_match_the_plain_loop(target):
    assert_same_run(hosts.train(hosts.trainer(target)), hosts.expected(target))


@pytest.mark.parametrize("kind", [SPS, SPSIMA])
def test_the_other_rules_match_too(kind):
    assert_same_run(hosts.train(hosts.trainer("teacher", rule=kind)), hosts.expected("teacher", rule=kind))


def test_the_published_rule_uses_the_teachers_loss_exactly():
    options = {"safeguard": False, "max_step": 0.05}
    run = hosts.train(hosts.trainer("column", options=options))
    assert_same_run(run, hosts.expected("column", **options))


@pytest.mark.parametrize("target", ["teacher", "column"])
def test_gpt2_is_scaled_by_the_count_that_the_trainer_uses(target):
    made = hosts.trainer(target, kind="gpt2")
    shifts = made._loss_shifts_labels

    def loss(network, examples):
        batch = language.collate(examples)
        batch["labels"][:, 0] = batch["input_ids"][:, 0]
        return language.summed_loss(network, batch)[0] / (batch["labels"][:, int(shifts) :] != -100).sum()

    def labelled_from_the_start(examples):
        batch = language.collate(examples)
        batch["labels"][:, 0] = batch["input_ids"][:, 0]
        return batch

    made.data_collator = labelled_from_the_start
    assert_same_run(hosts.train(made), hosts.expected(target, "gpt2", loss=loss))


@pytest.mark.parametrize("target", hosts.TARGETS)
def test_seq2seq_trainer_with_a_model_that_ignores_the_token_count(target):
    args = hosts.arguments(transformers.Seq2SeqTrainingArguments)
    made = hosts.trainer(target, kind="t5", make=transformers.Seq2SeqTrainer, args=args)

    def loss(network, examples):
        """The Trainer leaves the means of a model that accepts the count undivided."""
        mean = language.mean_of_means(2)(network, examples)
        return mean * len(examples) / 2 if made.model_accepts_loss_kwargs else mean

    assert_same_run(hosts.train(made), hosts.expected(target, "t5", loss=loss))


@pytest.mark.parametrize("target", ["teacher", "column"])
def test_a_model_without_loss_keywords_is_averaged_by_micro_batch(target):
    network = language.model()
    network.accepts_loss_kwargs = False
    run = hosts.train(hosts.trainer(target, network=network))
    assert_same_run(run, hosts.expected(target, loss=language.mean_of_means(2)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    network = language.model()
    network.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_run(hosts.train(hosts.trainer("teacher", network=network)), hosts.expected("teacher"))


def test_a_compiled_model():
    made = hosts.trainer("column", args={"torch_compile_backend": "eager"})
    run = hosts.train(made)
    assert run["wrapper"] == "OptimizedModule"
    assert_same_run(run, hosts.expected("column"))


def test_bf16_autocast_also_covers_the_teacher(tmp_path):
    language.teacher().save_pretrained(tmp_path)
    teacher = Teacher(tmp_path)
    run = hosts.train(hosts.trainer(teacher, args={"bf16": True}))
    assert teacher.model.dtype == torch.bfloat16
    assert_same_run(run, hosts.expected("teacher"), tolerance=0.03)


@pytest.mark.parametrize("target", ["teacher", "column"])
@pytest.mark.parametrize("remove", [True, False])
def test_evaluation_between_steps_changes_nothing(target, remove):
    args = {"eval_strategy": "steps", "eval_steps": 1, "eval_on_start": True, "remove_unused_columns": remove}
    made = hosts.trainer(target, args=args, eval_dataset=hosts.data_and_target(target)[0])
    run = hosts.train(made)
    assert sum("eval_loss" in entry for entry in made.state.log_history) == 7
    assert_identical(run, hosts.train(hosts.trainer(target)))


@pytest.mark.parametrize("target", ["teacher", "column"])
def test_a_resumed_run_equals_an_unbroken_one_and_holds_no_teacher(target, tmp_path):
    args = {"output_dir": tmp_path, "save_strategy": "steps", "save_steps": 4, "weight_decay": 0.1}
    unbroken = hosts.train(hosts.trainer(target, args=args))
    resumed = hosts.train(hosts.trainer(target, args=args), resume=tmp_path / "checkpoint-4")
    assert_identical(resumed, unbroken)
    size = 4 * language.model().num_parameters()
    assert (tmp_path / "checkpoint-4/model.safetensors").stat().st_size < 1.5 * size
    assert set(torch.load(tmp_path / "checkpoint-4/optimizer.pt", weights_only=True)) == {
        "state",
        "param_groups",
    }


def test_the_figures_reach_tensorboard(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = hosts.train(hosts.trainer("teacher", args={"output_dir": tmp_path, "report_to": ["tensorboard"]}))
    (file,) = tmp_path.rglob("events.*")
    logged = events.EventAccumulator(str(file)).Reload()
    for name in ("step_size", "target", "gap", "grad_norm"):
        values = [event.value for event in logged.Scalars(f"train/{name}")]
        assert values == pytest.approx([entry[name] for entry in run["history"]])
    assert logged.Scalars("train/fresh")[-1].value == 1
    bounds = [tag for tag in logged.Tags()["scalars"] if tag.startswith("train/bound_")]
    assert sum(len(logged.Scalars(tag)) for tag in bounds) == len(run["history"])


def test_an_adamw_script_runs_with_its_arguments_left_in():
    args = {"learning_rate": 3e-4, "weight_decay": 0.5, "adam_beta2": 0.99, "max_grad_norm": 0.01}
    args.update(lr_scheduler_type="cosine_with_min_lr", lr_scheduler_kwargs={"min_lr": 1.5e-4})
    made = hosts.trainer(args=args)
    with pytest.warns(UserWarning, match="does not use adam_beta2 of"):
        run = hosts.train(made)
    network = language.model()

    def schedule(t):
        return 0.5 + 0.25 * (1 + torch.tensor(torch.pi * t / 6).cos().item())

    assert_same_run(
        run, language.plain_loop(network, groups=hosts.decay_groups(network, 0.5), schedule=schedule)
    )
    assert made.args.lr_scheduler_kwargs == {"min_lr": 1.5e-4}


def test_the_optimizers_own_decay_wins():
    made = hosts.trainer(options={"weight_decay": 0.2}, args={"weight_decay": 0.5, "learning_rate": 3e-4})
    with pytest.warns(UserWarning, match="does not use learning_rate"):
        run = hosts.train(made)
    assert_same_run(run, hosts.expected("zero", weight_decay=0.2))


def test_the_users_scheduler_is_kept_or_refused_with_the_line_to_change():
    def made(schedule, **args):
        network = language.model()
        optimizer = SPSAdam(network.parameters(), **OPTIONS)
        return hosts.trainer(network=network, optimizers=(optimizer, schedule(optimizer)), args=args)

    def halving(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    assert_same_run(hosts.train(made(halving)), hosts.expected("zero", schedule=lambda t: 0.5**t))
    with pytest.raises(ValueError, match="pass weight_decay to SPSAdam"):
        made(halving, weight_decay=0.1).train()
    with pytest.raises(ValueError, match="looks like an Adam learning rate"):
        made(lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-4, 6)).train()


def test_an_output_layer_that_was_replaced_for_new_tokens_is_trained():
    network = language.model()
    optimizer = SPSAdam(hosts.decay_groups(network, 0.1), **OPTIONS)
    network.resize_token_embeddings(language.VOCABULARY + 2, mean_resizing=False)
    twin = copy.deepcopy(network)
    run = hosts.train(hosts.trainer(network=network, optimizers=(optimizer, None)))
    assert_same_run(run, language.plain_loop(twin, groups=hosts.decay_groups(twin, 0.1)))


def test_a_parameter_from_outside_the_model_stays_and_one_that_was_left_out_is_named():
    network, outside = language.model(), torch.nn.Parameter(torch.ones(()))
    given = [*network.model.parameters(), outside]
    optimizer = SPSAdam(given, **OPTIONS)
    with pytest.warns(UserWarning, match=r"does not hold 1 parameters .* such as lm_head\.weight"):
        hosts.train(hosts.trainer(network=network, optimizers=(optimizer, None)))
    assert list(map(id, optimizer.parameters())) == list(map(id, given))


def test_a_layer_that_was_replaced_after_the_trainer_was_made_is_trained():
    made = hosts.trainer()
    made.model.model.norm = copy.deepcopy(made.model.model.norm)
    assert_same_run(hosts.train(made), hosts.expected("zero"))


class OwnGroups(Trainer):
    """Trains the vectors twice as fast as the matrices, and decays only those."""

    def create_optimizer(self, model=None):
        if self.optimizer is None:
            matrices, vectors = hosts.decay_groups(self.model, 0.1)
            kind, options = self.get_optimizer_cls_and_kwargs(self.args)
            vectors.update(lr=2 * self.args.learning_rate, weight_decay=0.0)
            self.optimizer = kind([matrices, vectors], **options)


def test_a_factory_gets_the_groups_of_a_trainers_own_optimizer():
    factory, args = (SPSAdam, OPTIONS), {"optim": "paged_adamw_8bit"}
    run = hosts.train(hosts.trainer(make=OwnGroups, args=args, optimizer_cls_and_kwargs=factory))
    network = language.model()
    matrices, vectors = hosts.decay_groups(network, 0.1)
    assert_same_run(run, language.plain_loop(network, groups=[matrices, {**vectors, "lr": 2.0}]))


@pytest.mark.parametrize("decay", [0.0, 0.1])
def test_a_factory_resumes_what_an_instance_saved(tmp_path, decay):
    args = {"output_dir": tmp_path, "save_strategy": "steps", "save_steps": 4, "weight_decay": decay}
    unbroken = hosts.train(hosts.trainer(args=args))
    made = hosts.trainer(args=args, optimizer_cls_and_kwargs=(SPSAdam, OPTIONS))
    assert_identical(hosts.train(made, tmp_path / "checkpoint-4"), unbroken)


@pytest.mark.parametrize("target", ["zero", "teacher"])
def test_a_subclass_may_make_the_optimizer_itself(target):
    class Making(Trainer):
        def create_optimizer(self, model=None):
            self.optimizer = SPSAdam(
                self.model.parameters(), target=hosts.data_and_target(target)[1], **OPTIONS
            )

    made = hosts.trainer(make=Making, optimizers=(None, None), args={"label_smoothing_factor": 0.2})
    assert_same_run(hosts.train(made), hosts.expected(target, loss=smoothed))


def test_a_default_run_warns_of_nothing(recwarn):
    hosts.train(hosts.trainer())
    assert [str(warning.message) for warning in recwarn if warning.category is UserWarning] == []


def test_the_model_card_names_the_optimizer_that_trained(tmp_path):
    made = hosts.trainer("teacher", args={"output_dir": tmp_path, "weight_decay": 0.25})
    hosts.train(made)
    made.create_model_card()
    card = (tmp_path / "README.md").read_text()
    assert "optimizer: SPSAdam with" in card and "weight_decay=0.25" in card and "target=Teacher" in card
    assert "ADAMW" not in card and "5e-05" not in card


def test_the_class_in_place_of_an_instance_gets_the_line_to_write():
    with pytest.raises(TypeError, match=r"write \(SPSAdam\(model.parameters"):
        hosts.trainer(optimizers=(SPSAdam, None))


def test_a_class_with_keywords_works_with_model_init():
    data, column = hosts.data_and_target("column")
    made = Trainer(
        args=hosts.arguments(),
        model_init=lambda: language.model(),
        train_dataset=data,
        data_collator=language.collate,
        optimizer_cls_and_kwargs=(SPSAdam, {"target": column, **OPTIONS}),
    )
    assert_same_run(hosts.train(made), hosts.expected("column"))


def test_use_optimizer_reaches_a_trainer_that_names_none():
    use_optimizer(SPSAdam, **OPTIONS)
    try:
        run = hosts.train(hosts.trainer(optimizers=(None, None)))
        with pytest.raises(ValueError, match="remove optimizers="):
            hosts.trainer(optimizers=(torch.optim.AdamW(language.model().parameters()), None))
    finally:
        use_optimizer(None)
    assert_same_run(run, hosts.expected("zero"))


def test_an_optimizer_that_would_not_train_the_model_is_refused():
    with pytest.raises(ValueError, match="holds none of the parameters"):
        hosts.trainer(optimizers=(SPSAdam(language.model().parameters()), None)).train()

    class Replacing(Trainer):
        def create_optimizer(self):
            self.optimizer = torch.optim.AdamW(self.model.parameters())

    with pytest.raises(RuntimeError, match="Replacing replaced SPSAdam"):
        hosts.trainer(make=Replacing).train()


def smoothed(network, examples):
    return language.token_mean(network, examples, smoothing=0.2)


def smoothed_sum(outputs, labels, num_items_in_batch):
    logits, labels = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return (
        torch.nn.functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=0.2)
        / num_items_in_batch
    )


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        return smoothed_sum(model(**inputs), labels, num_items_in_batch)


OUTSIDE = [{"args": {"label_smoothing_factor": 0.2}}, {"compute_loss_func": smoothed_sum}, {"make": OwnLoss}]


@pytest.mark.parametrize("how", OUTSIDE, ids=lambda how: next(iter(how)))
def test_a_loss_from_outside_the_model_is_computed_on_the_teacher_too(how):
    assert_same_run(hosts.train(hosts.trainer("teacher", **how)), hosts.expected("teacher", loss=smoothed))
    with pytest.raises(ValueError, match="not the model's own cross-entropy"):
        hosts.trainer("column", **how).train()


def test_a_compute_loss_that_never_calls_the_teacher_is_refused():
    class Stubborn(OwnLoss):
        def compute_loss(self, model, inputs, **options):
            return super().compute_loss(self.model, inputs, **options)

    with pytest.raises(ValueError, match="not the model's own cross-entropy"):
        hosts.trainer("teacher", make=Stubborn).train()


@pytest.mark.parametrize("target", ["teacher", "column"])
def test_a_weighted_loss_has_its_weight_in_the_target_and_an_auxiliary_one_stays_out(target):
    class Mixing(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            return 0.25 * loss + outputs.logits.square().mean()

    found = [entry["target"] for entry in hosts.train(hosts.trainer(target, make=Mixing))["history"]]
    assert found == pytest.approx(
        [0.25 * entry["target"] for entry in hosts.expected(target)["history"]], 1e-5
    )


def test_set_target_inside_compute_loss_is_in_the_units_of_its_result():
    network, taught = language.model(), language.teacher()
    network.accepts_loss_kwargs = False

    class Setting(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            sps_triton.set_target(self, taught(**inputs).loss)
            return model(**inputs).loss

    run = hosts.train(hosts.trainer(network=network, make=Setting))
    assert_same_run(run, hosts.expected("teacher", loss=language.mean_of_means(2)))


def test_a_micro_batch_without_labels_adds_nothing():
    data = language.rows()
    for row in data[2:4]:
        row["labels"] = [-100] * len(row["labels"])
    made = hosts.trainer("teacher", train_dataset=data)
    first = hosts.train(made)["history"][0]
    assert first["target"] == pytest.approx(language.token_mean(language.teacher(), data[:8]).item(), 1e-5)


@pytest.mark.parametrize("target", ["teacher", "column"])
def test_a_collator_that_joins_the_examples(target):
    made = hosts.trainer(target, data_collator=transformers.DataCollatorWithFlattening())
    assert_same_run(hosts.train(made), hosts.expected(target))


def test_a_missing_column_is_named_before_training():
    from datasets import Dataset

    for data in (language.rows(), Dataset.from_list(language.rows())):
        with pytest.raises(ValueError, match=r"Column\('absent'\).*has no such column"):
            hosts.trainer(Column("absent"), train_dataset=data).train()


def test_labels_that_a_collator_changed_after_scoring_are_refused():
    def truncating(examples):
        return {name: value[:, :6] for name, value in language.collate(examples).items()}

    with pytest.raises(ValueError, match="labels changed after"):
        hosts.trainer("column", data_collator=truncating).train()


@pytest.mark.parametrize("target", ["teacher", "column"])
def test_a_student_with_another_vocabulary_is_refused_and_a_padded_one_is_not(target):
    with pytest.raises(ValueError, match="another tokenizer"):
        hosts.trainer(target, network=language.model(vocab_size=300)).train()
    run = hosts.train(hosts.trainer(target, network=language.model(vocab_size=64)))
    assert run["history"][0]["target"] == pytest.approx(hosts.expected(target)["history"][0]["target"], 1e-5)


def test_a_copy_of_the_student_does_not_take_the_teacher_along(tmp_path):
    made = hosts.trainer("teacher")
    hosts.train(made)
    torch.save(copy.deepcopy(made.model), tmp_path / "trained")
    made.model.zero_grad()
    torch.save(language.model(), tmp_path / "new")
    assert (tmp_path / "trained").stat().st_size < 1.2 * (tmp_path / "new").stat().st_size
