"""The closed forms of inf f_i, against a numerical minimiser."""

import math

import pytest
import torch
from scipy.special import lambertw
from torch.nn import functional as F

from sps_triton.targets import bounds

LOSSES = {
    "squared": (lambda u, y: (u - y).square() / 2, bounds.squared_loss),
    "exponential": (lambda u, y: torch.exp(-y.sign() * u), lambda a, y, l2: bounds.exponential_loss(a, l2)),
    "logistic": (lambda u, y: F.softplus(-y.sign() * u), lambda a, y, l2: bounds.logistic_loss(a, l2)),
}


def samples():
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(5, 4, generator=generator, dtype=torch.float64)
    labels = torch.randn(5, generator=generator, dtype=torch.float64)
    return features * torch.tensor([0.0, 0.01, 0.3, 1.0, 10.0])[:, None], labels


def minimum(phi, features, labels, l2):
    x = torch.zeros(features.shape[-1], dtype=torch.float64, requires_grad=True)
    solver = torch.optim.LBFGS(
        [x], max_iter=200, tolerance_grad=1e-12, tolerance_change=1e-18, line_search_fn="strong_wolfe"
    )

    def closure():
        solver.zero_grad()
        loss = phi(features @ x, labels).mean() + l2 / 2 * x.square().sum()
        loss.backward()
        return loss.detach()

    solver.step(closure)
    return closure().item()


@pytest.mark.parametrize("l2", [1e-3, 0.1, 30.0])
@pytest.mark.parametrize("name", LOSSES)
def test_closed_form_is_the_minimum_of_each_sample(name, l2):
    phi, closed_form = LOSSES[name]
    features, labels = samples()
    expected = [minimum(phi, a, y, l2) for a, y in zip(features, labels, strict=True)]
    assert closed_form(features, labels, l2).tolist() == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("name", LOSSES)
def test_mean_over_a_minibatch_is_a_lower_bound(name):
    phi, closed_form = LOSSES[name]
    features, labels = samples()
    assert closed_form(features, labels, 0.1).mean() <= minimum(phi, features, labels, 0.1)


@pytest.mark.parametrize("strength", [1e-12, 1.0, 1e6, 1e30])
def test_exponential_loss_follows_lambert_w_at_any_scale(strength):
    w = lambertw(strength).real
    value = bounds.exponential_loss(torch.ones(1, dtype=torch.float64), 1 / strength)
    assert value.item() == pytest.approx((w + w * w / 2) / strength, rel=1e-12, abs=0)


def test_sparse_integer_and_half_features_give_the_dense_result():
    features = torch.tensor([[0, 1, 2], [0, 0, 0]])
    expected = bounds.logistic_loss(features.float(), 0.1)
    for form in (features, features.bfloat16(), features.float().to_sparse()):
        torch.testing.assert_close(bounds.logistic_loss(form, 0.1), expected)


@pytest.mark.parametrize("l2", [0.0, -1.0, math.inf, math.nan])
def test_l2_must_be_positive(l2):
    with pytest.raises(ValueError, match="use the target 0"):
        bounds.logistic_loss(torch.ones(2, 3), l2)


def test_labels_that_would_broadcast_are_refused():
    with pytest.raises(ValueError, match="one label for each row"):
        bounds.squared_loss(torch.ones(2, 3), torch.ones(2, 1), 0.1)
