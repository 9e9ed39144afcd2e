"""Small models of the kinds in benchmarks/models, compiled against eager."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import opshim
from tests.opencl.compiled.support import assert_as_eager, below, normal
from tests.support import require

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}


class Calling(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(parts)

    def forward(self, *inputs):
        return self.function(*inputs, **dict(self.parts.items()))


def bert():
    transformers = require("transformers")
    kind = {"num_attention_heads": 2, "problem_type": "single_label_classification"}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES, **kind))

    def loss(ids, labels, model):
        return model(ids, attention_mask=ids > 3, labels=labels).loss

    return Calling(loss, model=model), below(32, 2, 8), below(2, 2)


def llama():
    transformers = require("transformers")
    config = transformers.LlamaConfig(**SIZES, num_attention_heads=2, num_key_value_heads=1)
    return transformers.LlamaForCausalLM(config)


def lora():
    def adapted(x, base, down, up):
        return base(x) + up(down(x)) * 2

    model = llama().requires_grad_(False)
    attention = model.model.layers[0].self_attn
    low_rank = {"down": nn.Linear(16, 4, bias=False), "up": nn.Linear(4, 16, bias=False)}
    attention.q_proj = Calling(adapted, base=attention.q_proj, **low_rank)
    return Calling(lambda ids, model: model(ids, labels=ids).loss, model=model), below(32, 2, 8)


def vit():
    def classify(x, patches, block, head):
        return head(block(patches(x).flatten(2).mT).mean(1))

    block = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True, norm_first=True)
    parts = {"patches": nn.Conv2d(4, 16, 2, 2), "block": block, "head": nn.Linear(16, 2)}
    return Calling(classify, **parts), normal(2, 4, 4, 8, grad=False)


def convnet():
    """A residual block of ResNet's, and a gated depthwise one of EfficientNet's."""

    def classify(x, residual, depthwise, gate):
        x = depthwise((x + residual(x)).relu())
        return F.max_pool2d(x * gate(x.mean((2, 3))).sigmoid()[..., None, None], 2)

    residual = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4))
    depthwise = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.BatchNorm2d(4), nn.SiLU())
    parts = {"residual": residual, "depthwise": depthwise, "gate": nn.Linear(4, 4)}
    return Calling(classify, **parts), normal(2, 4, 4, 8, grad=False)


def diffusion():
    def denoise(x, steps, time, norm, out):
        angles = steps[:, None] * torch.arange(2, device=x.device).exp()
        low = F.avg_pool2d(x, 2) + time(torch.cat([angles.sin(), angles.cos()], 1))[..., None, None]
        return F.mse_loss(out(F.interpolate(F.silu(norm(low)), scale_factor=2)), x)

    parts = {"time": nn.Linear(4, 4), "norm": nn.GroupNorm(2, 4), "out": nn.Conv2d(4, 4, 3, 1, 1)}
    return Calling(denoise, **parts), normal(2, 4, 4, 8, grad=False), below(9, 2)


def graph():
    def attend(x, edges, project):
        sources, targets = edges[:, edges[0] != edges[1]]  # A size that depends on the data.
        x = project(x)
        weights = F.leaky_relu(x[sources] + x[targets]).sum(1, keepdim=True).exp()
        totals = x.new_ones(len(x), 1).index_add(0, targets, weights)
        return torch.zeros_like(x).index_add(0, targets, x[sources] * weights / totals[targets])

    def edges():
        """Always with four loops, since only sizes that come back are replayed."""
        sources, steps = (
            torch.randint(8, (24,)),
            torch.randint(1, 8, (24,)) * (torch.arange(24) > 3),
        )
        return torch.stack([sources, (sources + steps) % 8])

    return Calling(attend, project=nn.Linear(4, 4)), normal(8, 4, grad=False), edges


def detector():
    def detect(boxes, head):
        scores = head(boxes)
        best = scores[:, 0].topk(6).indices
        sampled = best[
            torch.randperm(6, device=boxes.device)[: int((scores[:, 1] > 0).sum()) % 3 + 2]
        ]
        return F.smooth_l1_loss(scores[sampled].exp().clamp(max=3), boxes[sampled])

    return Calling(detect, head=nn.Linear(4, 4)), normal(8, 4, grad=False)


def vocoder():
    def spectrum(x, up):
        wave = F.leaky_relu(up(x)).tanh()[:, 0]
        window = torch.hann_window(8, device=x.device)
        return torch.stft(wave, 8, 4, window=window, return_complex=True).abs().mean()

    return Calling(spectrum, up=nn.ConvTranspose1d(4, 1, 4, 2, 1)), normal(2, 4, 8, grad=False)


@pytest.mark.parametrize("make", [bert, lora, vit, convnet, diffusion, graph, detector, vocoder])
def test_gradients_and_buffers(device, make):
    with opshim.patch(report=False) as session:
        compiled, eager = assert_as_eager(device, *make())
    assert compiled <= eager
    assert not [row.op for row in session.report.gaps if row.route == "cpu"]


@pytest.mark.parametrize("make", [convnet, pytest.param(bert, marks=pytest.mark.slow)])
def test_autocast(device, make):
    with opshim.patch(report=False), torch.autocast(device.type, torch.bfloat16):
        compiled, eager = assert_as_eager(device, *make())
    assert compiled < eager


def test_decoding(device):
    def sample():
        torch.manual_seed(0)
        return model.generate(
            ids, min_new_tokens=5, max_new_tokens=5, do_sample=True, pad_token_id=0
        )

    with opshim.patch(report=False):
        model, ids = llama().eval().to(device), torch.randint(5, 32, (1, 8)).to(device)
        expected = sample().tolist()
        model.compile()
        assert [sample().tolist() for _ in range(3)] == [expected] * 3
