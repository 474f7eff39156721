"""`optim="sps_adam"`, `learning_rate`, and the arguments that the Trainer records."""

import json
import pickle

import pytest
import torch
from transformers import HfArgumentParser, TrainerCallback, TrainingArguments

from sps_triton import SPS, SPSIMA, SPSAdam, SPSMuon
from sps_triton.optim import find_optimizer
from tests import language
from tests.hosts import hosts
from tests.language import OPTIONS, assert_identical, assert_same_run

pytestmark = pytest.mark.usefixtures("hosts_on_the_cpu")

TEXT = "warmup_steps=2, backend=torch"
ADAM = {"optim": "sps_adam", "optim_args": f"{TEXT}, eps=1e-3"}


def named(target="zero", **args):
    return hosts.trainer(target, args=args, optimizers=(None, None))


@pytest.mark.parametrize(("name", "rule"), [("sps", SPS), ("sps_ima", SPSIMA)])
def test_a_name_trains_as_the_plain_loop_does(name, rule):
    assert_same_run(hosts.train(named(optim=name, optim_args=TEXT)), hosts.expected("zero", rule=rule))


def test_sps_muon_is_told_its_model():
    run = hosts.train(named(optim="sps_muon", optim_args=f"{TEXT}, eps=1e-3"))
    network = language.model()
    assert_same_run(run, language.plain_loop(network, rule=SPSMuon, model=network, eps=1e-3), 1e-3)


def test_optim_args_hold_pairs_words_and_a_target():
    more = ",betas=(0.5,0.9),fresh=false,target={'column': 'teacher_loss'}"
    run = hosts.train(named("column", optim="sps_adam", optim_args=ADAM["optim_args"] + more))
    assert_same_run(run, hosts.expected("column", betas=(0.5, 0.9), fresh=False))


@pytest.mark.parametrize("text", ["betas=0.5,0.9", "eps", "eps=print(1)", "eps=1)(eps=2", "**{}"])
def test_optim_args_that_are_not_plain_values_are_refused(text):
    with pytest.raises(ValueError, match=r"optim_args: .* is not a list of arguments"):
        named(optim="sps_adam", optim_args=text)


def test_the_command_line_and_a_yaml_file_take_the_name(tmp_path):
    (tmp_path / "run.yaml").write_text("optim: sps_ima\noptim_args: {momentum: 0.5}\nuse_cpu: true\n")
    parser = HfArgumentParser(TrainingArguments)
    (given,) = parser.parse_args_into_dataclasses(
        ["--optim=sps_ima", "--optim_args=momentum=.5", "--use_cpu"]
    )
    for args in (given, *parser.parse_yaml_file(tmp_path / "run.yaml")):
        optimizer = hosts.trainer(args=args, optimizers=(None, None)).create_optimizer()
        assert (type(optimizer), optimizer.defaults["momentum"], optimizer.defaults["lr"]) == (SPSIMA, 0.5, 1)
        assert json.loads(args.to_json_string())["optim"] == "sps_ima"
        assert type(pickle.loads(pickle.dumps(args.optim))) is str


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("rate", [0.3, 3.0])
def test_a_large_learning_rate_multiplies_the_step(rate):
    expected = hosts.expected("zero", lr=rate)
    assert_same_run(hosts.train(named(**ADAM, learning_rate=rate)), expected)
    made = hosts.trainer(args={"learning_rate": rate}, optimizer_cls_and_kwargs=(SPSAdam, OPTIONS))
    assert_same_run(hosts.train(made), expected)


def test_a_rate_that_is_not_used_is_named_with_the_way_out():
    with pytest.warns(UserWarning, match=r"does not use learning_rate.*0\.1 or more multiplies"):
        assert_same_run(hosts.train(named(**ADAM, learning_rate=0.02)), hosts.expected("zero"))
    with pytest.warns(UserWarning, match="made with lr=1: give it lr=3"):
        hosts.train(hosts.trainer(args={"learning_rate": 3}))


def test_an_optimizer_that_is_handed_over_comes_before_the_name():
    network = language.model()
    made = hosts.trainer(network=network, args=ADAM, optimizers=(torch.optim.SGD(network.parameters()), None))
    made.train()
    assert find_optimizer(made) is None


def test_the_recorded_arguments_name_the_optimizer_and_repeat_the_run(tmp_path):
    seen = {}

    class Reporter(TrainerCallback):
        def on_train_begin(self, args, *_, **__):
            seen.update(args.to_dict())

    floor = {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 1e-5}}
    made = hosts.trainer(args={**floor, "weight_decay": 0.1}, callbacks=[Reporter()])
    run = hosts.train(made)
    assert (seen["optim"], seen["learning_rate"]) == ("sps_adam", 1.0)
    made.save_model(tmp_path)
    assert (made.args.optim, made.args.learning_rate) == ("adamw_torch_fused", 5e-5)
    saved = torch.load(tmp_path / "training_args.bin", weights_only=False)
    saved.optim_args += ", backend=torch"
    assert_identical(hosts.train(hosts.trainer(args=saved, optimizers=(None, None))), run)
