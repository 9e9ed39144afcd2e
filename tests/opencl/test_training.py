"""Whole models train on the OpenCL device as on the CPU, and never leave it."""

import pytest
import torch
from torch import nn

import opshim
from benchmarks import workloads
from tests.support import require, rows, train

ON_DEVICE = ("opencl", "decomposition")


def assert_trains_alike(model, loss_of, device, steps=3, **options):
    """Three steps, so that calls are run, recorded and replayed."""
    expected = train(model, loss_of, "cpu", steps)
    with opshim.patch(report=False, routes=ON_DEVICE, **options) as session:
        losses, grads = train(model, loss_of, device, steps)
    torch.testing.assert_close(losses, expected[0], rtol=1e-4, atol=1e-5)
    scale = max(grad.abs().max() for grad in expected[1])
    torch.testing.assert_close(grads, expected[1], rtol=1e-3, atol=1e-4 * float(scale))
    assert not rows(session.report, route="cpu")
    return session.report


def workload(name):
    model, inputs, targets = workloads.build(name, small=True)
    return model, lambda model, device: model(inputs.to(device), targets.to(device))


@pytest.mark.parametrize("name", workloads.NAMES)
def test_workload_matches_the_cpu_and_verifies(device, name):
    # One step where batch norm over 16 values would amplify rounding from step to step.
    steps = 1 if name == "resnet18" else 3
    report = assert_trains_alike(*workload(name), device, steps, verify=True)
    assert not report.gaps
    assert {row.route for row in report.ops} == {"opencl"}


@pytest.mark.parametrize("name", ["policy", "gpt", "lstm", "unet"])
def test_workload_steps_without_a_patch(device, name):
    step, reference = (workloads.make_step(name, where, small=True) for where in (device, "cpu"))
    for _ in range(4):
        torch.testing.assert_close(step().cpu(), reference(), rtol=1e-4, atol=1e-5)


TEXT = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1}
ATTENTION = {**TEXT, "num_attention_heads": 4, "intermediate_size": 48}
HUGGING_FACE = {
    "LlamaForCausalLM": {**ATTENTION, "num_key_value_heads": 2},
    "BertForMaskedLM": {**ATTENTION, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0},
    "MambaForCausalLM": {**TEXT, "state_size": 4},
    "ConvNextForImageClassification": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2},
}


@pytest.mark.parametrize("name", HUGGING_FACE)
def test_hugging_face_model_matches_the_cpu(device, name):
    kind = getattr(require("transformers"), name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**HUGGING_FACE[name])).train()
    tokens = torch.randint(1, 50, (2, 6))
    inputs = {"input_ids": tokens, "labels": tokens}
    if "Image" in name:
        inputs = {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.tensor([0, 1])}

    def loss_of(model, device):
        return model(**{key: value.to(device) for key, value in inputs.items()}).loss

    assert_trains_alike(model, loss_of, device, trace=False)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize(
    "options", [{}, {"num_layers": 2, "bidirectional": True, "batch_first": True, "bias": False}]
)
def test_recurrent_layers(device, kind, options):
    torch.manual_seed(0)
    x = torch.randn(5, 3, 4)

    def loss_of(model, device):
        output, last = model(x.to(device))
        return output.tanh().mean() + sum((state * state).mean() for state in last)

    assert_trains_alike(kind(4, 6, **options), loss_of, device)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("both", [False, True])
def test_packed_sequences_of_changing_lengths(device, kind, both):
    torch.manual_seed(0)
    model, x = kind(4, 6, 2, bidirectional=both), torch.randn(35, 3, 4)
    for lengths in ([35, 2, 17], [1, 33, 33]):

        def loss_of(model, device, lengths=lengths):
            packed = nn.utils.rnn.pack_padded_sequence(x.to(device), lengths, enforce_sorted=False)
            output, last = model(packed)
            # Given as the first state too, so that its gradient is checked.
            states = model(packed, last)[1]
            return output.data.cumsum(0).tanh().mean() + sum((s * s).mean() for s in states)

        report = assert_trains_alike(model, loss_of, device, verify=both)
        assert rows(report, op=f"opshim::{kind.__name__.lower()}_scan") and not report.gaps


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_has_a_second_derivative_and_an_output_to_change(device, kind):
    torch.manual_seed(0)
    host = torch.randn(3, 2, 4)

    def loss_of(model, device):
        x = host.clone().to(device).requires_grad_()
        (slope,) = torch.autograd.grad(model(x)[0].sum(), x, create_graph=True)
        return (slope * slope).mean() + model(x)[0].relu_().mean()

    with torch.backends.mkldnn.flags(enabled=False):
        assert_trains_alike(kind(4, 6), loss_of, device)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_recurrent_cells(device, kind):
    torch.manual_seed(0)
    x = torch.randn(3, 4)

    def loss_of(model, device):
        return sum(s.tanh().mean() for s in model(x.to(device), model(x.to(device))))

    assert_trains_alike(kind(4, 6), loss_of, device)


def test_a_projected_lstm_takes_the_usual_path(device):
    torch.manual_seed(0)
    x = torch.randn(5, 3, 4)
    model = nn.LSTM(4, 6, proj_size=2)
    assert_trains_alike(model, lambda model, device: model(x.to(device))[0].mean(), device)
