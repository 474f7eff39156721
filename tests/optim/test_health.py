import math
import warnings

import pytest
import torch

from sps_triton import SPS
from tests.problems import give_gradients, parameters


def reports(device, losses, lr=1.0, **options):
    params = parameters((4,), device=device)
    optimizer = SPS(params, **options)
    optimizer.param_groups[0]["lr"] = lr
    give_gradients(params)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for loss in losses:
            optimizer.step(loss=loss)
            if device == "cuda":
                torch.cuda.synchronize()
    return [str(warning.message) for warning in caught if "SPS" in str(warning.message)]


@pytest.mark.parametrize(
    ("loss", "options", "told"),
    [
        (math.nan, {}, "skipped the last"),
        (1.0, {"safeguard": False, "target": 2.0}, "steps of size zero"),
        (1.0, {"lr": 1e-4}, "peak at 1.0"),
    ],
)
def test_a_run_that_does_not_learn_is_reported_once(device, loss, options, told):
    (report,) = reports(device, [loss / (1 + t) for t in range(130)], **options)
    assert told in report


def test_a_loss_that_never_changes_is_reported(device):
    (report,) = reports(device, [1.0] * 60)
    assert "the same loss" in report


def test_a_run_with_a_few_overflows_is_not(device):
    assert not reports(device, [math.inf] * 20 + [1 / t for t in range(1, 120)])
