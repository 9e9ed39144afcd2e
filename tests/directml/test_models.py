"""Whole models against the CPU. The Hugging Face ones are tiny and random: nothing is fetched."""

import pytest
import torch

import opshim
from benchmarks import workloads
from tests.shared.libraries import build, check_generation, check_gradients
from tests.support import train


@pytest.mark.parametrize("name", workloads.NAMES)
def test_a_workload_has_the_gradients_of_the_cpu(device, name):
    model, inputs, targets = workloads.build(name, small=True)

    def loss_of(model, where):
        return model(inputs.to(where), targets.to(where))

    expected = train(model, loss_of, "cpu", steps=1)
    with opshim.patch(report=False):
        actual = train(model, loss_of, device, steps=1)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["BERT", "GPT-2", "Llama", "T5", "ViT"])
def test_a_text_or_vision_model_has_the_gradients_of_the_cpu(device, name):
    check_gradients(*build(name), device)


def test_swin_has_the_gradients_of_the_cpu(device):
    from transformers import SwinConfig, SwinForImageClassification

    # The second block shifts its windows, and so masks them. 14 patches a side need padding.
    sizes = {"embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4}
    model = SwinForImageClassification(SwinConfig(image_size=28, patch_size=2, **sizes))
    inputs = {"pixel_values": torch.rand(2, 3, 28, 28), "labels": torch.tensor([0, 1])}
    check_gradients(model.eval(), inputs, device)


def test_wav2vec2_has_the_gradients_of_the_cpu(device):
    model, inputs = build("Wav2Vec2")
    inputs["attention_mask"] = (torch.arange(400) < torch.tensor([[400], [300]])).long()
    check_gradients(model, inputs, device)


def test_whisper_has_the_gradients_of_the_cpu(device):
    model, inputs = build("Whisper")
    inputs["decoder_attention_mask"] = (inputs["labels"] != -100).long()
    check_gradients(model, inputs, device)


@pytest.mark.parametrize(("name", "beams"), [("GPT-2", 1), ("Llama", 2), ("T5", 1), ("Whisper", 1)])
def test_generate_gives_the_tokens_of_the_cpu(device, name, beams):
    check_generation(name, device, num_beams=beams)
