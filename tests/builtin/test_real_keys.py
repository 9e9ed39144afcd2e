"""patch() on torch's own MPS and XPU dispatch keys, both present at once."""

import contextlib
import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import opshim
from opshim._torch.dispatcher import registered
from tests.support import rows

aten = torch.ops.aten
traced_or_not = pytest.mark.parametrize("trace", [True, False])
X = torch.linspace(-2, 3, 12).view(3, 4)


def installed():
    """All that a patch may change: kernels, and attributes of torch's modules and classes."""
    keys = [part + key for key in ("MPS", "XPU") for part in ("", "Autograd")]
    owners = (torch, torch._utils, torch.serialization, torch.Tensor, nn.Module)
    functions = {
        (owner.__name__, name): value
        for owner in (*owners, nn.parallel.DistributedDataParallel)
        for name, value in vars(owner).items()
        if callable(value) or isinstance(value, property)
    }
    return {key: registered(key) for key in (*keys, "BackendSelect")}, functions


@contextlib.contextmanager
def kernel(name, key, function):
    library = torch.library.Library("aten", "IMPL")
    library.impl(name, function, key)
    try:
        yield
    finally:
        library._destroy()


@traced_or_not
def test_a_gap_is_served_and_is_a_gap_again_afterwards(device, trace):
    x = X.to(device)
    with opshim.patch(report=False, trace=trace) as session:
        result = x.erf()
    assert result.device == device
    torch.testing.assert_close(result.cpu(), X.erf())
    assert session.report.backend["name"] == device.type
    assert [row.route for row in session.report.gaps if "erf" in row.op] == ["cpu"]
    with pytest.raises(NotImplementedError):
        x.erf()


@pytest.mark.skipif(
    torch.__version__ >= "2.5", reason="later engines run backward only on the accelerator built in"
)
@traced_or_not
def test_training_gives_the_cpus_weights(device, trace):
    def train(model, where):
        model.to(where)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for _ in range(2):
            optimizer.zero_grad()
            F.cross_entropy(model(X.to(where)), torch.tensor([1, 0, 2]).to(where)).backward()
            optimizer.step()
        return [weight.detach().cpu() for weight in model.parameters()]

    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 3))
    expected = train(copy.deepcopy(model), "cpu")
    with opshim.patch(report=False, trace=trace):
        torch.testing.assert_close(train(model, device), expected)


@traced_or_not
def test_each_backend_gets_its_own_report(trace):
    with opshim.patch(report=False, trace=trace) as session:
        X.to("mps").erf(), X.to("xpu").tan()
    found = {r.backend["name"]: " ".join(row.op for row in r.gaps) for r in session.reports}
    assert "erf" in found["mps"] and "tan" not in found["mps"]
    assert "tan" in found["xpu"] and "erf" not in found["xpu"]


@traced_or_not
def test_one_op_is_guarded_on_both_backends(trace):
    def wrong(x):
        return torch.ones(x.shape).to(x.device)

    with kernel("erf", "MPS", wrong), kernel("erf", "XPU", wrong):
        with opshim.patch(report=False, trace=trace, force={"aten::erf": "cpu"}):
            for name in ("mps", "xpu"):
                torch.testing.assert_close(X.to(name).erf().cpu(), X.erf())
        assert X.to("mps").erf().cpu().eq(1).all()


@pytest.mark.parametrize("first_to_go", ["mps", "xpu", None])
def test_two_backends_come_off_whole_in_any_order(first_to_go, monkeypatch):
    with opshim.patch(report=False):
        pass  # Torch itself replaces some functions as its modules load.
    before = installed()
    for _ in range(2):
        with opshim.patch(report=False), monkeypatch.context() as patch:
            if first_to_go:
                module = torch.backends.mps if first_to_go == "mps" else torch.xpu
                patch.setattr(module, "is_available", lambda: False)
            with opshim.patch(report=False):
                left = "mps" if first_to_go == "xpu" else "xpu"
                torch.testing.assert_close(X.to(left).erf().cpu(), X.erf())
                if first_to_go:
                    assert installed()[0][first_to_go.upper()] == before[0][first_to_go.upper()]
        assert installed() == before


@traced_or_not
def test_float64_stays_on_the_cpu_for_mps(trace):
    with opshim.patch(report=False, trace=trace) as session:
        made = [
            X.double().to("mps"),
            X.to("mps").double(),
            torch.tensor(X.tolist(), dtype=torch.float64, device="mps"),
        ]
        total = sum(made) + torch.zeros(4, dtype=torch.float64, device="mps")
        assert total.float().device.type == "mps"
        torch.testing.assert_close(total.cpu(), 3 * X.double())
    assert any("float64" in row.reason for row in session.report.gaps)


def test_a_checkpoint_loads_onto_the_device():
    file = io.BytesIO()
    torch.save({"x": X, "double": X.double()}, file)
    file.seek(0)
    with opshim.patch(report=False):
        loaded = torch.load(file, map_location="mps", weights_only=True)
        assert loaded["x"].device.type == "mps"
        torch.testing.assert_close([each.cpu() for each in loaded.values()], [X, X.double()])


def test_an_encoder_is_told_not_to_make_nested_tensors(device):
    x, mask = X[None], torch.tensor([[True, True, False]])
    with opshim.patch(report=False):
        assert torch._nested_tensor_from_mask_left_aligned(x, mask)
        assert not torch._nested_tensor_from_mask_left_aligned(x.to(device), mask.to(device))


@traced_or_not
def test_a_shipped_rule_keeps_only_its_calls_from_the_kernel(trace):
    reached = []

    def pool(x, size):
        reached.append(x.shape[-1])
        return tuple(each.to("mps") for each in aten.adaptive_max_pool2d(x.cpu(), size))

    session = opshim.patch(report=False, trace=trace)
    with kernel("adaptive_max_pool2d", "MPS", pool), session:
        for side in (7, 8):
            x = torch.randn(1, 2, side, side)
            found = F.adaptive_max_pool2d(x.to("mps"), 4).cpu()
            torch.testing.assert_close(found, F.adaptive_max_pool2d(x, 4))
    assert reached == [8]
    assert rows(session.report, status="wrong")


def mps_only_calls():
    """Ops that only MPS has: the name, its arguments, and what the CPU computes otherwise."""
    x, w = torch.randn(2, 2, 6, 5).requires_grad_(), torch.randn(2, 2, 3, 2).requires_grad_()
    b = torch.randn(2).requires_grad_()

    def backward(y, *leaves):
        grad = torch.randn_like(y)
        return grad, torch.autograd.grad(y, leaves, grad)

    geometry = [1, 0], [2, 1], [1, 2], 1
    y = F.conv2d(x, w, b, (2, 1), (1, 0), (1, 2))
    yield "_mps_convolution", (x, w, b, *geometry), y
    grad, grads = backward(y, x, w, b)
    yield "mps_convolution_backward", (x, grad, w, *geometry, [True] * 3), grads
    geometry = [0, 1], [1, 0], [2, 1], [1, 2], 1
    y = F.conv_transpose2d(x, w, None, (2, 1), (0, 1), (1, 0), 1, (1, 2))
    yield "_mps_convolution_transpose", (x, w, *geometry), y
    grad, grads = backward(y, x, w)
    yield "mps_convolution_transpose_backward", (x, grad, w, *geometry, [True] * 2), grads
    matrix = torch.randn(2, 5).requires_grad_()
    grad, grads = backward(F.linear(x, matrix, b), x, matrix, b)
    yield "linear_backward", (x, grad, matrix, [True] * 3), grads
    grad, grads = backward(F.max_pool2d(x, 2), x)
    yield "max_pool2d_backward", (grad, x, [2, 2]), grads[0]
    mask = torch.ones(6, 6).tril().bool()
    y = F.scaled_dot_product_attention(x, x, x, mask)
    yield "_scaled_dot_product_attention_math_for_mps", (x, x, x, mask), y


def test_the_ops_that_only_mps_has_can_be_served():
    for name, args, expected in list(mps_only_calls()):
        if not hasattr(aten, name):
            continue  # Torch 2.4 has no attention of MPS's own.
        with torch.no_grad(), opshim.patch(report=False):
            found = getattr(aten, name)(*(a.to("mps") if torch.is_tensor(a) else a for a in args))
        found = found[0] if "attention" in name else found
        torch.testing.assert_close(found, expected, check_device=False, atol=1e-4, rtol=1e-5)
