"""State that a release has written must open whole in every later one.

Commit 241da7b wrote the files of format 1, and 02feab7 those of format 2. They are never written again.
"""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import sps_triton
from sps_triton import stats
from tests.hosts import hosts
from tests.problems import batches, loss_of, network

FOLDER = Path(__file__).parent / "saved"
RULES = {"SPS": (), "SPSIMA": (), "SPSAdam": (), "FUVAL": (4,)}
VERSIONS = (1, 2)


def opened(version, rule):
    """A run of 30 steps, and what it held when it was saved."""
    saved = torch.load(FOLDER / f"format-{version}.pt", weights_only=True)[rule]
    model = network()
    optimizer = getattr(sps_triton, rule)(model.parameters(), *RULES[rule], target=1.5)
    optimizer.load_state_dict(saved["state"])
    return model, optimizer, saved


def step_sizes(model, optimizer, factors):
    for i, (batch, factor) in enumerate(zip(batches(len(factors)), factors, strict=True)):
        optimizer.backward(factor * loss_of(model, batch))
        optimizer.step(**({"index": i % 4} if RULES[optimizer.name] else {}))
        optimizer.zero_grad()
        yield stats(optimizer)["step_size"]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("version", VERSIONS)
def test_saved_state_opens_whole_and_trains_on(version, rule):
    model, optimizer, saved = opened(version, rule)
    held = saved["contents"]
    assert held["stats"].items() <= stats(optimizer).items()
    for name in ("peak_lr", "mean_norm"):
        assert optimizer.tracker.values()[name] == held["slots"][name.upper()]
    torch.testing.assert_close(list(optimizer.state.values()), held["tensors"], rtol=0, atol=0)
    torch.testing.assert_close(
        getattr(optimizer, "sample_targets", None), held["sample_targets"], rtol=0, atol=0
    )
    list(step_sizes(model, optimizer, [1, 1]))
    assert stats(optimizer)["step"] == held["stats"]["step"] + 2


@pytest.mark.parametrize("first", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize("rule", ["SPS", "SPSIMA", "SPSAdam"])
@pytest.mark.parametrize("version", VERSIONS)
def test_it_goes_on_at_about_its_step_size_whatever_the_first_batch_is(version, rule, first):
    model, optimizer, saved = opened(version, rule)
    optimizer.load_state_dict(optimizer.state_dict())  # it may be saved again before it takes a step
    for size in step_sizes(model, optimizer, [first, 1, 1]):
        assert 0.5 < size / saved["contents"]["stats"]["step_size"] < 2


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("version", VERSIONS)
def test_it_opens_through_distributed_checkpointing(version, tmp_path):
    model, optimizer, saved = opened(version, "SPSAdam")
    dcp.save(saved["state"], checkpoint_id=tmp_path)
    list(step_sizes(model, optimizer, [1]))
    template = optimizer.state_dict()
    dcp.load(template, checkpoint_id=tmp_path)
    optimizer.load_state_dict(template)
    assert saved["contents"]["stats"].items() <= stats(optimizer).items()


@pytest.mark.parametrize("version", [*VERSIONS, "present"])
def test_a_rank_that_takes_only_the_places_of_its_own_list_gets_all(version):
    """As do the ranks to which torch broadcasts a full state dict."""
    model, source, saved = opened(2 if version == "present" else version, "SPSAdam")
    if version == "present":
        list(step_sizes(model, source, [1]))
        saved["state"] = source.state_dict()
    optimizer = sps_triton.SPSAdam(network().parameters())
    own, (group,) = optimizer.state_dict()["param_groups"][0]["tracker"], saved["state"]["param_groups"]
    group["tracker"] = [*group["tracker"], *own[len(group["tracker"]) :]][: len(own)]
    optimizer.load_state_dict(saved["state"])
    assert optimizer.tracker.values() == source.tracker.values()


@pytest.mark.usefixtures("hosts_on_the_cpu")
@pytest.mark.parametrize("version", VERSIONS)
def test_a_trainer_resumes_at_about_its_step_size(version):
    folder = FOLDER / f"trainer-{version}"
    last = json.loads((folder / "trainer_state.json").read_text())["log_history"][-1]
    trainer = hosts.trainer(args={"num_train_epochs": 12, "weight_decay": 0.1})
    trainer.train(resume_from_checkpoint=str(folder))
    first = next(entry for entry in trainer.state.log_history if entry["step"] > last["step"])
    before, after = (entry["step_size"] / entry["learning_rate"] for entry in (last, first))
    assert 0.5 < after / before < 2
    assert stats(trainer)["step"] == trainer.state.global_step
