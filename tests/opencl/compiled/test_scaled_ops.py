"""The ops with a factor, which Dynamo would take apart, give the CPU's eager results."""

import pytest
import torch

from tests.opencl.compiled.support import CALLS, assert_as_eager, normal


def lerp_(x, y, factor):
    torch._foreach_lerp_([x], [y], factor)
    return x


# In float16, each has a step on the way that overflows.
OPS = {
    "addcmul_": (lambda x, y, factor: x.addcmul_(y, y, value=factor), 1e-5),
    "addcdiv_": (lambda x, y, factor: x.addcdiv_(y, y.reciprocal(), value=factor), 1e-5),
    "addcdiv": (lambda x, y, factor: torch.addcdiv(x, y, y.reciprocal(), value=factor), 1e-5),
    "add_": (lambda x, y, factor: x.add_(y, alpha=factor), 4.0),
    "lerp_": (lerp_, 0.25),
}


@pytest.mark.parametrize("is_tensor", [False, True])
@pytest.mark.parametrize("name", OPS)
def test_float16_is_rounded_only_once(device, session, name, is_tensor):
    function, factor = OPS[name]
    compiled = torch.compile(function)
    for call in range(CALLS + 1):  # A number that changes becomes a symbol.
        x, y = torch.tensor([-60000.0, 1]), torch.tensor([16384.0, 2])
        number = factor * (1 + call // 2 / 4)
        given = torch.tensor(number).to(device) if is_tensor else number
        found = compiled(x.half().to(device), y.half().to(device), given)
        torch.testing.assert_close(found.cpu(), function(x, y, number).half())


def test_a_fractional_factor_of_integers_is_cut(device, session):
    function, x = OPS["addcmul_"][0], torch.tensor([3, -2])
    compiled = torch.compile(function, fullgraph=True)
    for _ in range(CALLS):
        found = compiled(x.to(device), x.to(device), 2.5)
        assert found.tolist() == function(x.clone(), x, 2.5).tolist()


@pytest.mark.parametrize("name", OPS)
def test_a_tensor_as_the_factor_of_float32_ends_no_graph(device, session, name):
    makers = normal(5, grad=False), normal(5, grad=False), lambda: torch.rand(())
    assert_as_eager(device, OPS[name][0], *makers, fullgraph=True)


@pytest.mark.parametrize("name", ["addcmul_", "addcdiv_", "addcdiv", "add_"])
def test_gradients_pass_through(device, session, name):
    function = OPS[name][0]
    assert_as_eager(device, lambda x, y: function(x * 2, y, 0.5), normal(5), normal(5))


@pytest.mark.parametrize("foreach", [False, True])
def test_a_compiled_adam_step_holds_a_large_float16_gradient(device, session, foreach):
    def trained(where, wrap):
        weight = torch.ones(4, dtype=torch.float16).to(where).requires_grad_()
        optimizer = torch.optim.Adam([weight], 0.125, eps=1e-3, foreach=foreach)
        step = wrap(optimizer.step)
        for _ in range(CALLS):
            weight.grad = torch.full_like(weight, 512)
            step()
        return weight.detach().cpu(), optimizer.state[weight]["exp_avg_sq"].cpu()

    torch.testing.assert_close(trained(device, torch.compile), trained("cpu", lambda step: step))
