"""Transformers loads a Llama in bitsandbytes' 4-bit format, and generates with it."""

import json

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=64,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    initializer_range=0.2,
)
LlamaForCausalLM(config).save_pretrained("model")
quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
model = AutoModelForCausalLM.from_pretrained(
    "model", quantization_config=quantization, device_map="auto"
)
assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.uint8
if model.device.type == "cpu":
    model = model.dequantize()  # On some processors its CPU kernels compute in bfloat16.
prompt = torch.tensor([[1, 5, 7, 9]]).to(model.device)
with torch.no_grad():
    logits = model(prompt).logits[0, -1]
tokens = model.generate(prompt, max_new_tokens=3, do_sample=False)[0]
print(
    json.dumps({"device": logits.device.type, "logits": logits.tolist(), "tokens": tokens.tolist()})
)
