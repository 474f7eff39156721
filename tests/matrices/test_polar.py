import pytest
import torch

from sps_triton.kernels.triton_symmetric import symmetric_product
from sps_triton.matrices import polar
from tests.matrices import problem

# These take the symmetric kernel.
ON_A_CARD = [(1030, 1030), (2000, 1024)] * torch.cuda.is_available()


def orthogonalised(batch, scale=1.0):
    polar.orthogonalise(batch := batch.clone(), scale, "auto")
    return batch


@pytest.mark.parametrize("shape", [(9, 9), (5, 40), (40, 5), (20, 24), (2, 3)])
def test_both_forms_map_the_singular_values_and_keep_the_vectors(shape):
    batch = torch.randn(3, *shape, dtype=torch.float64) * torch.tensor([1e-6, 1, 1e6]).view(3, 1, 1)
    torch.testing.assert_close(orthogonalised(batch, 2.5), 2.5 * problem.polar(batch))


def test_singular_values_down_to_a_five_hundredth_of_the_norm_come_close_to_one():
    sigma = torch.logspace(0, -2.3, 50, dtype=torch.float64)
    assert (sigma[-1] / sigma.norm()) < 1 / 400
    assert (orthogonalised(sigma.diag()[None])[0].diag() - 1).abs().max() < 0.16


@pytest.mark.parametrize("shape", [(128, 128), (65, 1000), (520, 96), *ON_A_CARD])
def test_bfloat16_is_close_and_never_runs_away(shape, device):
    """A matrix of rank one has its singular value at the very end of the maps' range."""
    order = torch.arange(1, shape[0] + 1)[:, None]
    noise = torch.randn(shape)
    hard = [torch.full(shape, value) for value in (1.0, 0.37, 1e-3)]
    hard += [noise[:, :1] * noise[:1], noise * (order < 2), noise / order**2, noise + 30]
    batch = torch.stack([noise, *hard, 0 * noise]).bfloat16()
    result = orthogonalised(batch.to(device)).cpu().float()
    assert torch.linalg.matrix_norm(result, 2).max() < 1.25
    expected = problem.polar(batch[0])
    assert (result[0] - expected).norm() < 0.08 * expected.norm()
    assert not result[-1].any()


@pytest.mark.parametrize(("side", "depth"), [(128, 64), (300, 70), (257, 257)])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_symmetric_kernel_gives_the_whole_product(side, depth, transposed, device):
    x = torch.randn(2, side, depth, device=device).half()  # Triton's interpreter cannot multiply bfloat16
    x = x.mT.contiguous().mT if transposed else x
    expected = x.float() @ x.float().mT
    gram = symmetric_product(x, x.mT, None, 1.0, 0.0)
    torch.testing.assert_close(gram, expected.half(), atol=1e-3, rtol=1e-3)
    found = symmetric_product(x, x.mT, gram, 0.5, -2.0)
    torch.testing.assert_close(found, (0.5 * expected - 2 * gram).half(), atol=1e-3, rtol=1e-3)
