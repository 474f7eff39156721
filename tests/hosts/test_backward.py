"""However a backward pass is run, compiled, split or repeated, the step is right or is refused."""

from contextlib import suppress

import pytest
import torch
from torch import nn

from sps_triton import SPSAdam, stats
from tests.problems import batches, network, weights

DATA = batches(3)


def criterion(outputs, labels):
    return nn.functional.mse_loss(outputs, labels, reduction="sum") / len(DATA[0][1])


def thirds(*tensors):
    return zip(*(tensor.chunk(3) for tensor in tensors), strict=True)


def plain(model, x, y):
    (loss := criterion(model(x), y)).backward()
    return loss


def summed(model, x, y):
    return sum(plain(model, *part).item() for part in thirds(x, y))


def chunked_head(model, x, y):
    cut = (hidden := model[:-1](x)).detach().requires_grad_()
    loss = sum(plain(model[-1], *part).detach() for part in thirds(cut, y))
    hidden.backward(cut.grad)
    return loss


def cached(model, x, y):
    loss = plain(nn.Identity(), outputs := model(x).detach().requires_grad_(), y)
    for part, gradient in thirds(x, outputs.grad):
        model(part).backward(gradient)
    return loss


def cached_in_a_hook(model, x, y):
    loss = plain(nn.Identity(), outputs := model(x).detach().requires_grad_(), y).detach().requires_grad_()

    @loss.register_hook
    @torch.enable_grad()
    def replay(factor):
        for part, gradient in thirds(x, outputs.grad):
            (factor * (model(part) * gradient).sum()).backward()

    loss.backward()
    return loss


class Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, head, hidden, y):
        with torch.enable_grad():
            ctx.cut = hidden.detach().requires_grad_()
            return sum(plain(head, *part).detach() for part in thirds(ctx.cut, y))

    @staticmethod
    def backward(ctx, factor):
        return None, factor * ctx.cut.grad, None


def tiled(model, x, y):
    (loss := Tiled.apply(model[-1], model[:-1](x), y)).backward()
    return loss


def one_parameter_at_a_time(model, x, y):
    loss = criterion(model(x), y)
    for parameter in model.parameters():
        loss.backward(inputs=[parameter], retain_graph=True)
    return loss


def after_a_pass_to_the_inputs(model, x, y):
    criterion(model(probe := x.clone().requires_grad_()), y).backward(inputs=[probe])
    return plain(model, x, y)


def after_a_pass_that_failed(model, x, y):
    plain(model, x, y)
    (hidden := model[:-1](x)).register_hook(lambda _: 1 / 0)
    with suppress(ZeroDivisionError):
        plain(model[-1], hidden, y)
    model.zero_grad(set_to_none=False)
    return plain(model, x, y)


def by_hand(model, x, y):
    gradients = torch.autograd.grad(loss := criterion(model(x), y), list(model.parameters()))
    for parameter, gradient in zip(model.parameters(), gradients, strict=True):
        parameter.grad = gradient
    return loss


def with_compiled_autograd(model, x, y):
    loss = criterion(model(x), y)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        loss.backward()
    return loss


def after_swapping(model, x, y):
    for parameter in model.parameters():
        torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().clone()))
    return plain(model, x, y)


def compiled(model, x, y):
    with torch._dynamo.config.patch(compiled_autograd=True):
        return torch.compile(plain, backend="eager")(model, x, y)


def run(way):
    model = network()
    optimizer = SPSAdam(model.parameters(), warmup_steps=0)
    for batch in DATA:
        model.zero_grad()
        optimizer.step(loss=way(model, *batch))
    return weights(model), stats(optimizer)["loss"]


WAYS = [summed, chunked_head, cached, cached_in_a_hook, tiled, one_parameter_at_a_time, by_hand, compiled]
WAYS += [after_a_pass_to_the_inputs, after_a_pass_that_failed, with_compiled_autograd, after_swapping]


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_the_same_gradient_takes_the_same_step(way):
    torch.testing.assert_close(run(way), run(plain), rtol=1e-5, atol=1e-5)


def twice(model, x, y):
    (loss := criterion(model(x), y)).backward(retain_graph=True)
    loss.backward()
    return loss


def from_vectors(model, x, y):
    for part, labels in thirds(x, y):
        losses = nn.functional.mse_loss(model(part), labels, reduction="none")
        losses.backward(torch.ones_like(losses) / len(x))
    return losses.sum() / len(x)


def with_a_second_loss_on_the_head(model, x, y):
    plain(model[-1], model[:-1](x).detach(), y)
    return plain(model, x, y)


def last_of(way):
    return pytest.param(lambda model, x, y: [way(model, *part) for part in thirds(x, y)][-1], id=way.__name__)


def accumulated_after_swapping(model, x, y):
    after_swapping(model, x, y)
    return plain(model, x, y)


SHORT = [twice, from_vectors, with_a_second_loss_on_the_head, accumulated_after_swapping]
SHORT += map(last_of, [cached, cached_in_a_hook, tiled, with_compiled_autograd, compiled])


@pytest.mark.parametrize("way", SHORT)
def test_a_loss_that_describes_only_some_of_the_passes_is_refused(way):
    with pytest.raises(RuntimeError, match=r"comes from [23] backward passes"):
        run(way)
