import pytest

from tests.shared.libraries import check_generation, check_training


@pytest.mark.parametrize(
    "name", ["GPT-2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("ViT", "Whisper"))]
)
def test_training_steps_match_the_cpu(device, name):
    check_training(name, device)


def test_generate_gives_the_tokens_of_the_cpu(device):
    check_generation("GPT-2", device)
