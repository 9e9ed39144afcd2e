"""Every pointwise formula against the CPU, and the generator under any layout."""

import math
import random

import pytest
import torch
from torch.nn import functional as F

from opshim._torch.schema import describe
from opshim.impls.opencl.kernels import table
from opshim.impls.opencl.kernels.formulas import FORMULAS
from opshim.impls.opencl.runtime import registry
from opshim.impls.opencl.runtime.context import current
from tests.opencl.parity import check

table()

FLOATS = [0.0, -0.0, 0.3, -0.7, 0.5, 1.0, -1.0, 2.5, -2.75, 3.0, 21.5, -40.25]
FLOATS += [math.inf, -math.inf, math.nan]
INTEGERS = [1, -1, 2, -3, 5, 7, -128, 127, 70, 0]
OTHER_DTYPES = [torch.float64, torch.float16, torch.bfloat16, torch.int32, torch.uint8, torch.bool]
ARGUMENTS = {"min_val": -0.5, "max_val": 2, "min": -1, "max": 2, "self_is_result": False}
ARGUMENTS |= {"is_result": False, "decimals": 1, "rounding_mode": "floor", "eps": 0.1}
# At NaN the CPU gives 0 in its vector loop, and the gradient in the loop for the remainder.
UNDECIDED_AT_NAN = ("hardtanh_backward", "hardshrink_backward", "softshrink_backward")
DIVISIONS = ("div", "floor_divide", "remainder", "fmod")


@pytest.fixture(autouse=True)
def torchs_own_kernels(monkeypatch):
    """oneDNN's gelu of infinity is NaN. Torch's own kernels, on the CPU too, give infinity."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


def values(dtype, position, nonzero):
    """Along a dimension of its own, so that the operands meet in every combination."""
    numbers = FLOATS if dtype.is_floating_point else INTEGERS[: -1 if nonzero else None]
    return torch.tensor(numbers).to(dtype).view(-1, *[1] * position)


def call_of(name, op, dtype):
    args, kwargs = [], {}
    for position, argument in enumerate(describe(op).arguments):
        if "Tensor" in argument.type:
            kind = torch.bool if argument.name == "condition" else dtype
            value = values(kind, sum(map(torch.is_tensor, args)), name in DIVISIONS and position)
        elif argument.name in ARGUMENTS:
            value = ARGUMENTS[argument.name]
        else:
            value = argument.default if argument.type == "str" else 2
        if argument.keyword_only:
            kwargs[argument.name] = value
        else:
            args.append(value)
    return args, kwargs


def assert_matches(actual, expected, what=""):
    half = expected.dtype in (torch.float16, torch.bfloat16)
    # The CPU rounds to half precision between the steps of some formulas, and the kernels do not.
    options = {"rtol": 4 * torch.finfo(expected.dtype).eps, "atol": 1e-3} if half else {}
    torch.testing.assert_close(
        actual.cpu(), expected, equal_nan=True, msg=lambda text: f"{what}: {text}", **options
    )


def check_formula(name, dtype, device, every_overload):
    ops = [op for op in registry.family(name) if not describe(op).written]
    ops = [op for op in ops if op in table()]
    for op in ops if every_overload else ops[:1]:
        args, kwargs = call_of(name, op, dtype)
        if name in UNDECIDED_AT_NAN and dtype.is_floating_point:
            args[1] = args[1][:-1]
        try:
            expected = op(*args, **kwargs)
        except (RuntimeError, TypeError):
            continue
        if not any(map(torch.is_tensor, args)):
            continue
        try:
            actual = op(*(a.to(device) if torch.is_tensor(a) else a for a in args), **kwargs)
        except NotImplementedError as declined:
            assert dtype is not torch.float32 and "did not build" not in str(declined)
            continue
        assert_matches(actual, expected, op)


@pytest.mark.parametrize("name", FORMULAS)
def test_formula(device, name):
    formula = FORMULAS[name]
    if formula.floats:
        check_formula(name, torch.float32, device, every_overload=False)
    if formula.integers and formula.integers != formula.floats:
        check_formula(name, torch.int64, device, every_overload=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMULAS)
def test_formula_in_every_dtype_and_overload(device, name):
    for dtype in (torch.float32, torch.int64, *OTHER_DTYPES):
        if dtype is not torch.float64 or current().limits.fp64:
            check_formula(name, dtype, device, every_overload=dtype in (torch.float32, torch.int64))


@pytest.mark.parametrize("dtype", OTHER_DTYPES)
def test_arithmetic_in_each_dtype(device, dtype):
    for name in ("add", "lt"):
        check_formula(name, dtype, device, every_overload=False)


def on_both(function, device, *tensors, times=3):
    """Three calls: one runs, one is recorded, one is replayed."""
    for _ in range(times):
        expected = function(*(t.clone() for t in tensors))
        actual = function(*(t.to(device) for t in tensors))
        assert_matches(actual, expected)
    return actual, expected


PROMOTIONS = {
    "int by float": lambda i, f: i * 0.5,
    "true division": lambda i, f: i / 3,
    "mixed": lambda i, f: i + f,
    "0-d": lambda i, f: f.half() * f[0].double(),
    "on the CPU": lambda i, f: f * torch.tensor(1.5),
    "compare in place": lambda i, f: f.lt_(0.5),
    "out": lambda i, f: torch.add(i, i, out=f.new_empty(0)),
    "half equality": lambda i, f: (f * 0 + 0.1).half() == 0.1,
    "wraps": lambda i, f: i.byte() + 255,
    "beyond a byte": lambda i, f: i.byte() < 256,
    "negative for a byte": lambda i, f: i.byte() > -1,
    "large": lambda i, f: (i + 2**53) * 3,
    "half overflow": lambda i, f: (f.half() * 1e-3) * 1e5,
    "masked fill": lambda i, f: f.masked_fill(i > 0, -math.inf),
}


@pytest.mark.parametrize("name", PROMOTIONS)
def test_type_promotion(device, name):
    on_both(PROMOTIONS[name], device, torch.arange(-3, 3), torch.linspace(-1, 1, 6))


def random_view(rng, shape):
    order = rng.sample(range(len(shape)), len(shape))
    steps = [rng.choice([1, 1, 2]) for _ in shape]
    start = rng.choice([0, 0, 1, 4])
    whole = [shape[d] * steps[d] for d in order]

    def view(memory):
        part = memory[start : start + math.prod(whole)].view(whole)
        part = part.permute([order.index(d) for d in range(len(shape))])
        return part[tuple(slice(None, None, step) for step in steps)]

    return view


@pytest.mark.parametrize("seed", range(40))
def test_any_strides_and_broadcasting(device, seed):
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 3, 4, 5, 0 if seed % 7 == 0 else 2]) for _ in range(seed % 5)]
    if seed % 8 == 1:
        shape = [130, 128 + seed % 3]  # large enough for vectors
    narrow = [size if rng.random() < 0.6 else 1 for size in shape][rng.randint(0, len(shape)) :]
    a, b, target = (random_view(rng, s) for s in (shape, narrow, shape))
    memory = torch.randn(3, 70_000, generator=torch.Generator().manual_seed(seed))
    actual, expected = on_both(lambda m: a(m[0]) + b(m[1]), device, memory)
    assert actual.is_contiguous() == expected.is_contiguous()
    on_both(lambda m: (torch.add(a(m[0]), b(m[1]), out=target(m[2])), m)[1], device, memory)
    on_both(lambda m: (target(m[2]).copy_(b(m[1])), m)[1], device, memory)


def test_a_plan_tells_aliases_and_numbers_apart(device):
    x = torch.arange(8.0)
    for number in (0.0, -0.0, 1, True, 1.0):
        actual, expected = on_both(lambda x, n=number: x * n, device, x)
        assert torch.equal(actual.cpu().signbit(), expected.signbit())
    on_both(lambda x: x[:4].add_(x.clone()[4:]), device, x)
    on_both(lambda x: x[:4].add_(x[4:]), device, x)


SPECIAL = {
    "i0e": torch.special.i0e,
    "i1": lambda x: torch.special.i1(x.clamp(max=80)),
    "erfcx": torch.special.erfcx,
    "log_ndtr": lambda x: torch.special.log_ndtr(-x),
    "ndtri": lambda x: torch.special.ndtri(x / 1001),
    "zeta": lambda x: torch.special.zeta(x.clamp(max=9) + 1.5, x.flip(0) + 0.1),
    "trigamma": lambda x: torch.polygamma(1, x),
    "polygamma": lambda x: torch.polygamma(3, x),
    "frexp": lambda x: torch.cat(torch.frexp(x)),
}


@pytest.mark.parametrize("name", SPECIAL)
def test_special_functions_keep_their_digits_over_the_whole_range(device, name):
    x = torch.logspace(-6, 3, 400)
    torch.testing.assert_close(
        SPECIAL[name](x.to(device)).cpu().double(), SPECIAL[name](x.double()), rtol=1e-5, atol=1e-30
    )


def test_tanh_saturates(device):
    x = torch.tensor([-1e4, -300.0, 300.0])
    on_both(lambda x: torch.ops.aten.gelu_backward(x * 0 + 1, x, approximate="tanh"), device, x)


def test_one_plan_serves_every_float(device):
    for number in (0.5, 1.5, -2.25, 1e300, math.nan):
        for x in (torch.arange(4), torch.arange(4.0).double()):
            on_both(lambda x, n=number: (x * n).add(x, alpha=0.1), device, x, times=1)


def test_bad_arguments_raise(device):
    x = torch.ones(2, 3, device=device)
    with pytest.raises(RuntimeError, match="must match the size"):
        x + x.t()
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    with pytest.raises(RuntimeError, match="can't be cast"):
        x.long().mul_(0.5)
    with pytest.raises(RuntimeError, match="more than one element"):
        x[0].expand(2, 3).add_(1)
    with pytest.raises(NotImplementedError, match="outside the range"):
        x.byte().clamp(max=256)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        (x.long() // 0).cpu()


DIFFERENTIABLE = {
    "glu": lambda x, y: F.glu(x * y),
    "prelu": lambda x, y: F.prelu(x - 0.5, y[0, :1]),
    "logsigmoid": lambda x, y: F.logsigmoid(x - y),
    "mse": F.mse_loss,
    "smooth l1": lambda x, y: F.smooth_l1_loss(x, y, beta=0.2),
    "huber": lambda x, y: F.huber_loss(x, y, reduction="sum", delta=0.2),
    "bce": lambda x, y: F.binary_cross_entropy(x, y.detach(), reduction="none") + y,
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_losses_and_gated_activations(device, name):
    def run(*inputs):
        inputs = [t.requires_grad_() for t in inputs]
        result = DIFFERENTIABLE[name](*inputs).sum()
        return torch.cat([t.flatten() for t in (result, *torch.autograd.grad(result, inputs))])

    on_both(run, device, *torch.rand(2, 3, 4, generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("kind", "tuvw")
@pytest.mark.parametrize("prefix", ["", "shifted_"])
def test_chebyshev_polynomials(device, prefix, kind):
    function = getattr(torch.special, f"{prefix}chebyshev_polynomial_{kind}")
    x, degree = torch.tensor([-1, 0.3, 0.8, 1, 1.01]), torch.tensor([[-2], [0], [1.5], [9], [70]])
    check(device, function, x.clone, degree.clone, grad=False)
