"""Well-known architectures, as their libraries build them, but tiny and with random weights.

A model's ops depend on its layers, not on their width, so these need what the full sizes need.
Each function returns a model in training mode and the input for one step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

Example = tuple[nn.Module, Any]


@dataclass(frozen=True)
class Model:
    name: str
    field: str
    library: str
    build: Callable[[], Example]


MODELS: dict[str, Model] = {}

_ENCODER = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
_ENCODER_DECODER = {"d_model": 16} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
}
_SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def model(name: str, field: str, library: str) -> Callable[[Callable[[], Example]], Any]:
    def add(build: Callable[[], Example]) -> Callable[[], Example]:
        MODELS[name] = Model(name, field, library, build)
        return build

    return add


class WithLoss(nn.Module):
    """A network and the loss that it is usually trained with."""

    def __init__(self, net: nn.Module, loss: Callable[..., Tensor]) -> None:
        super().__init__()
        self.net, self.loss = net, loss

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.loss(self.net, *inputs)


def _images() -> dict[str, Tensor]:
    return {"pixel_values": torch.rand(2, 3, 32, 32), "labels": torch.tensor([0, 1])}


def _text() -> dict[str, Tensor]:
    """Two sentences, one of them padded."""
    ids = torch.randint(3, 50, (2, 8))
    mask = (torch.arange(8) < torch.tensor([[8], [6]])).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def _boxes() -> dict[str, Any]:
    target = {"class_labels": torch.tensor([1]), "boxes": torch.tensor([[0.5, 0.5, 0.3, 0.2]])}
    return _images() | {"labels": [target, target]}


def _resnet_config() -> Any:
    from transformers import ResNetConfig

    return ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])


@model("ResNet", "vision", "transformers")
def resnet() -> Example:
    from transformers import ResNetForImageClassification

    return ResNetForImageClassification(_resnet_config()), _images()


@model("MobileNetV2", "vision", "transformers")
def mobilenet() -> Example:
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    return MobileNetV2ForImageClassification(MobileNetV2Config(depth_multiplier=0.1)), _images()


@model("ConvNeXt", "vision", "transformers")
def convnext() -> Example:
    from transformers import ConvNextConfig, ConvNextForImageClassification

    config = ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1], drop_path_rate=0.1)
    return ConvNextForImageClassification(config), _images()


@model("ViT", "vision", "transformers")
def vit() -> Example:
    from transformers import ViTConfig, ViTForImageClassification

    return ViTForImageClassification(ViTConfig(image_size=32, patch_size=8, **_ENCODER)), _images()


@model("DETR", "detection", "transformers")
def detr() -> Example:
    from transformers import DetrConfig, DetrForObjectDetection

    config = DetrConfig(backbone_config=_resnet_config(), num_queries=4, **_ENCODER_DECODER)
    return DetrForObjectDetection(config), _boxes()


@model("YOLOS", "detection", "transformers")
def yolos() -> Example:
    from transformers import YolosConfig, YolosForObjectDetection

    config = YolosConfig(image_size=[48, 48], patch_size=8, num_detection_tokens=4, **_ENCODER)
    return YolosForObjectDetection(config), _boxes()


@model("BERT", "language", "transformers")
def bert() -> Example:
    from transformers import BertConfig, BertForMaskedLM

    return BertForMaskedLM(BertConfig(vocab_size=50, **_ENCODER)), _text()


@model("GPT-2", "language", "transformers")
def gpt2() -> Example:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, **_SPECIAL_TOKENS)
    return GPT2LMHeadModel(config), _text()


@model("Llama", "language", "transformers")
def llama() -> Example:
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(vocab_size=50, num_key_value_heads=1, **_ENCODER)), _text()


@model("T5", "language", "transformers")
def t5() -> Example:
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = T5Config(vocab_size=50, decoder_start_token_id=0, **sizes)
    return T5ForConditionalGeneration(config), _text()


@model("Whisper", "speech", "transformers")
def whisper() -> Example:
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    config = WhisperConfig(
        vocab_size=50,
        num_mel_bins=8,
        max_source_positions=8,
        decoder_start_token_id=1,
        **_ENCODER_DECODER,
        **_SPECIAL_TOKENS,
    )
    inputs = {"input_features": torch.randn(2, 8, 16), "labels": _text()["labels"]}
    return WhisperForConditionalGeneration(config), inputs


@model("Wav2Vec2", "speech", "transformers")
def wav2vec2() -> Example:
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    config = Wav2Vec2Config(
        vocab_size=50,
        conv_dim=(8, 8),
        conv_stride=(5, 2),
        conv_kernel=(10, 3),
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        layerdrop=0,
        **_ENCODER,
    )
    inputs = {"input_values": torch.randn(2, 400), "labels": _text()["labels"]}
    return Wav2Vec2ForCTC(config), inputs


@model("Stable Diffusion U-Net", "diffusion", "diffusers")
def unet() -> Example:
    from diffusers import UNet2DConditionModel

    net = UNet2DConditionModel(
        block_out_channels=(8, 16),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        norm_num_groups=4,
        cross_attention_dim=8,
        attention_head_dim=2,
    )

    def loss(net: nn.Module, latents: Tensor, times: Tensor, text: Tensor) -> Tensor:
        noise = torch.randn_like(latents)
        return nn.functional.mse_loss(net(latents + noise, times, text).sample, noise)

    inputs = torch.randn(2, 4, 8, 8), torch.tensor([10, 500]), torch.randn(2, 4, 8)
    return WithLoss(net, loss), inputs


def _language_model(cell: type[nn.RNNBase]) -> Example:
    def loss(net: nn.ModuleList, ids: Tensor) -> Tensor:
        embedding, recurrent, head = net
        logits = head(recurrent(embedding(ids[:, :-1]))[0])
        return nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())

    recurrent = cell(16, 16, num_layers=2, dropout=0.1, batch_first=True)
    net = nn.ModuleList([nn.Embedding(50, 16), recurrent, nn.Linear(16, 50)])
    return WithLoss(net, loss), _text()["input_ids"]


@model("LSTM", "recurrent", "torch")
def lstm() -> Example:
    return _language_model(nn.LSTM)


@model("GRU", "recurrent", "torch")
def gru() -> Example:
    return _language_model(nn.GRU)


@model("PPO", "reinforcement learning", "stable-baselines3")
def ppo() -> Example:
    from gymnasium.spaces import Box, Discrete
    from stable_baselines3.common.policies import ActorCriticPolicy

    def loss(policy: Any, states: Tensor, returns: Tensor) -> Tensor:
        with torch.no_grad():
            actions, _, old = policy(states)
        values, log_prob, entropy = policy.evaluate_actions(states, actions)
        gain, ratio = (returns - returns.mean()) / returns.std(), (log_prob - old).exp()
        surrogate = torch.min(gain * ratio, gain * ratio.clamp(0.8, 1.2)).mean()
        return nn.functional.mse_loss(values.flatten(), returns) - surrogate - entropy.mean()

    policy = ActorCriticPolicy(Box(-1, 1, (4,)), Discrete(2), lambda _: 1e-3)
    return WithLoss(policy, loss), (torch.rand(8, 4), torch.randn(8))
