import pytest

from sps_triton.hosts.trainer.schedule import as_multipliers


@pytest.mark.parametrize(
    ("given", "learning_rate", "wanted"),
    [
        ({"min_lr": 1e-5, "num_cycles": 1e-5}, 1e-4, {"min_lr": 0.1, "num_cycles": 1e-5}),
        ({"lr_end": 3e-3}, 3e-2, {"lr_end": 0.1}),
        ({"warmup_min_lr": 0, "warmup_max_lr": 3e-2}, 3e-2, {"warmup_min_lr": 0, "warmup_max_lr": 1}),
        ({"warmup_min_lr": 3e-5, "warmup_max_lr": 3e-4}, 5e-5, {"warmup_min_lr": 0.1, "warmup_max_lr": 1}),
        ({"warmup_max_lr": 1e-5}, 5e-5, {"warmup_max_lr": 1}),
        ({"max_lr": 2e-4}, 1e-4, {"max_lr": 2}),
        ({"min_lr": 0.1, "max_lr": 1.0}, 5e-5, {"min_lr": 0.1, "max_lr": 1.0}),
        ({"min_lr": 0.1}, 1.0, {"min_lr": 0.1}),
    ],
)
def test_rates_on_adams_scale_become_fractions_of_the_peak_and_fractions_stay(given, learning_rate, wanted):
    assert as_multipliers(given, learning_rate, 1.0) == pytest.approx(wanted)
