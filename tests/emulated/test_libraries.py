import pytest

import opshim
from coverage_reports.models import MODELS
from opshim.backends.profile import shipped_profiles
from tests.shared.libraries import build, check_generation, check_training

NAMES = [name for name, model in MODELS.items() if model.library == "transformers"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "profile",
    [
        pytest.param(p, marks=() if p == "directml" else pytest.mark.slow)
        for p in shipped_profiles()
    ],
)
def test_training_steps_match_the_cpu(profile, name):
    check_training(name, opshim.emulate(profile))


@pytest.mark.parametrize(
    "name, search",
    [
        ("GPT-2", {}),
        ("Llama", {"do_sample": True, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.2}),
        ("T5", {"num_beams": 2}),
        ("Whisper", {}),
    ],
)
def test_generate_gives_the_tokens_of_the_cpu(device, name, search):
    check_generation(name, device, **search)


def test_a_model_from_a_checkpoint_switches_between_training_and_inference(device, tmp_path):
    model, inputs = build("GPT-2")
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    with opshim.patch(report=False):
        loaded.to(device).train().eval()
        loss = loaded(**{name: value.to(device) for name, value in inputs.items()}).loss.item()
    assert loss == pytest.approx(model(**inputs).loss.item(), rel=1e-4)
