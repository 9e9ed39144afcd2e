"""Random numbers: their distributions, and that seeds and saved states repeat them."""

import math

import pytest
import torch
from torch import distributions as D
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

N = 20_000


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_follows(samples, cdf):
    """Kolmogorov and Smirnov's test, at a level of 1 in 10,000."""
    ranks = cdf(samples.cpu().double().flatten().sort().values)
    assert (ranks - torch.linspace(0, 1, len(ranks))).abs().max() < 2.23 / math.sqrt(len(ranks))


def assert_frequencies(samples, expected):
    counts = samples.cpu().long().flatten().bincount(minlength=len(expected))
    torch.testing.assert_close(counts / samples.numel(), torch.tensor(expected), rtol=0, atol=0.015)


CONTINUOUS = {
    "uniform": (lambda x: x.uniform_(-2, 3), D.Uniform(-2, 3)),
    "normal": (lambda x: x.normal_(1, 2), D.Normal(1, 2)),
    "strided": (lambda x: x[::2].normal_(), D.Normal(0, 1)),
    "double": (lambda x: x.double().normal_(), D.Normal(0, 1)),
    "tensors": (lambda x: torch.normal(x + 1, x + 2), D.Normal(1, 2)),
    "log normal": (lambda x: x.log_normal_(0, 0.5), D.LogNormal(0, 0.5)),
    "exponential": (lambda x: x.exponential_(3), D.Exponential(3.0)),
    "cauchy": (lambda x: x.cauchy_(1, 2), D.Cauchy(1, 2)),
    "gamma": (lambda x: torch._standard_gamma(x + 2.5), D.Gamma(2.5, 1)),
    "dirichlet": (lambda x: torch._sample_dirichlet(x.view(-1, 2) + 1)[:, 0], D.Uniform(0, 1)),
    "rrelu": (lambda x: F.rrelu(x - 1, 0.25, 0.5, training=True), D.Uniform(-0.5, -0.25)),
    "small gamma": (lambda x: torch._standard_gamma(x + 0.4), D.Gamma(0.4, 1)),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_distribution(device, name):
    draw, distribution = CONTINUOUS[name]
    assert_follows(draw(torch.zeros(N, device=device)), distribution.cdf)


def test_discrete_distributions(device):
    x = torch.zeros(N, device=device)
    assert_frequencies(x.clone().bernoulli_(0.3), [0.7, 0.3])
    assert_frequencies(torch.bernoulli(x + 0.8), [0.2, 0.8])
    assert_frequencies(torch.randint(-2, 2, (N,), device=device) + 2, [0.25] * 4)
    assert_frequencies(x.clone().geometric_(0.5).clamp(max=3), [0, 0.5, 0.25, 0.25])
    weights = torch.tensor([1.0, 0.0, 3.0, 0.0]).to(device)
    assert_frequencies(weights.multinomial(N, replacement=True), [0.25, 0, 0.75, 0])
    assert_frequencies(weights.expand(N, 4).multinomial(1), [0.25, 0, 0.75, 0])
    assert sorted(weights.multinomial(2).tolist()) == [0, 2]
    order = torch.randperm(100, device=device).tolist()
    assert order != sorted(order) == list(range(100))


def test_half_precision_never_rounds_up_to_the_bound(device):
    values = torch.rand(N, dtype=torch.bfloat16, device=device).cpu()
    assert values.min() >= 0 and 0.99 < values.max() < 1


def test_seeds_states_and_generators_repeat_a_draw(device):
    def draws(**options):
        return [tuple(torch.rand(4, device=device, **options).tolist()) for _ in range(5)]

    first = draws()
    assert len(set(first)) == 5
    state, later = torch.opencl.get_rng_state(), draws()
    torch.manual_seed(0)
    assert draws() == first != later
    torch.opencl.set_rng_state(state)
    own = [draws(generator=torch.Generator().manual_seed(7)) for _ in range(2)]
    assert own[0] == own[1] != first
    assert draws() == later


@pytest.mark.parametrize("offset", [0, 1])
def test_dropout(device, offset):
    x = torch.ones(N + 3, device=device)[offset:].requires_grad_()
    results = [F.dropout(x, 0.25) for _ in range(4)]
    assert not torch.equal(results[2].cpu(), results[3].cpu())
    results[3].sum().backward()
    assert torch.equal(x.grad.cpu(), results[3].cpu())
    assert_frequencies((results[3].detach().cpu() * 0.75).round(), [0.25, 0.75])


def test_checkpointing_repeats_the_mask(device):
    x = torch.ones(64, device=device, requires_grad=True)
    y = checkpoint(lambda x: F.dropout(x, 0.5) * x, x, use_reentrant=False)
    y.sum().backward()
    assert torch.equal(x.grad.cpu(), 2 * y.detach().cpu())


def test_a_bad_probability_raises_at_the_next_read(device):
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        torch.bernoulli(torch.full((3,), 1.5, device=device)).cpu()
