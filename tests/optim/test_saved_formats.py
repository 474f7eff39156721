"""State that a release has written must open whole in every later one.

`python -m tests.optim.test_saved_formats` writes the file for a new format. An old file is never rewritten.
"""

from pathlib import Path

import pytest
import torch

import sps_triton
from sps_triton.engine.tracker import FORMAT
from sps_triton.rules import slots
from tests.problems import batches, loss_of, network

FOLDER = Path(__file__).parent / "saved"
RULES = {"SPS": (), "SPSIMA": (), "SPSAdam": (), "FUVAL": (4,)}
# Where each number stands may change with the format, but not what it is.
SLOTS = "STEP SKIPPED PEAK_LR MEAN_NORM AGE JUMP NOW OLD FALL RISE LOWEST PEAK_LOSS PEAK_STEP".split()  # noqa: SIM905


def build(rule):
    model = network()
    return model, getattr(sps_triton, rule)(model.parameters(), *RULES[rule], target=1.5)


def train(model, optimizer, data):
    for i, batch in enumerate(data):
        optimizer.backward(loss_of(model, batch))
        optimizer.step(**({"index": i % 4} if RULES[optimizer.name] else {}))
        optimizer.zero_grad()


def contents(optimizer, names=SLOTS):
    tracker = optimizer.tracker.buffer.tolist()
    return {
        "stats": sps_triton.stats(optimizer),
        "slots": {name: tracker[getattr(slots, name)] for name in names},
        "tensors": [dict(state) for state in optimizer.state.values()],
        "sample_targets": getattr(optimizer, "sample_targets", None),
    }


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_saved_state_opens_whole_and_trains_on(version, rule):
    saved = torch.load(FOLDER / f"format-{version}.pt", weights_only=True)[rule]
    model, optimizer = build(rule)
    optimizer.load_state_dict(saved["state"])
    torch.testing.assert_close(
        contents(optimizer, saved["contents"]["slots"]), saved["contents"], rtol=0, atol=0
    )
    train(model, optimizer, batches(2))
    assert sps_triton.stats(optimizer)["step"] == saved["contents"]["stats"]["step"] + 2


def test_a_run_from_format_1_goes_on_as_if_it_had_kept_its_longest_step():
    steps = []
    for version in (1, 2):
        model, optimizer = build("SPSAdam")
        train(model, optimizer, batches(30))
        state = optimizer.state_dict()
        if version == 1:
            for group in state["param_groups"]:
                group.update(format=1, tracker=group["tracker"][:17])
        optimizer.load_state_dict(state)
        train(model, optimizer, batches(1))
        steps.append(sps_triton.stats(optimizer)["step_size"])
        assert optimizer.state_dict()["param_groups"][0]["format"] == FORMAT
    assert steps[0] == steps[1] > 0


if __name__ == "__main__":
    runs = {}
    for name in RULES:
        pair = build(name)
        train(*pair, batches(30))
        runs[name] = {"state": pair[1].state_dict(), "contents": contents(pair[1])}
    FOLDER.mkdir(exist_ok=True)
    with (FOLDER / f"format-{FORMAT}.pt").open("xb") as file:
        torch.save(runs, file)
