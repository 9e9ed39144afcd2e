"""Calls of torch-directml's fused functions. The first word of a key is the function's name."""

import torch


def randn(*shapes):
    return [torch.randn(shape) for shape in shapes]


def attention(queries=3, past=0, mask=None):
    cache = randn((2, 2, past, 4), (2, 2, past, 4)) if past else (None, None)
    return [*randn((2, queries, 8), (2, 3, 8), (2, 3, 8)), 8, 2, *cache, mask]


def causal(diagonal):
    return torch.ones(2, 2, 3, 5, dtype=torch.int32).tril(diagonal)


def rotary(width, key_heads=4):
    table = (1, 1, 10, width)
    return [*randn((2, 4, 3, 8), (2, key_heads, 3, 8), table, table), 2, 3, width]


X, UP, DOWN = (2, 3, 8), (16, 8), (8, 16)
CALLS = {
    "rmsnorm": lambda: [*randn(X, 8), 0.1],
    "mlp_llama": lambda: randn(X, UP, UP, DOWN),
    "mlp_llama with biases": lambda: randn(X, UP, UP, DOWN, 16, 16, 8),
    "mlp_phi2": lambda: randn(X, UP, DOWN, 16, 8),
    "mlp_phi3": lambda: randn(X, (32, 8), DOWN),
    "mlp_phi3 with biases": lambda: randn(X, (32, 8), DOWN, 32, 8),
    "multi_head_attention": attention,
    "multi_head_attention across sequences": lambda: attention(queries=1),
    "multi_head_attention with a cache": lambda: attention(past=2),
    "multi_head_attention with a mask": lambda: attention(past=2, mask=causal(2)),
    "multi_head_attention with every key masked": lambda: attention(past=2, mask=causal(-1)),
    "apply_rotary_position_emb": lambda: rotary(8),
    "apply_rotary_position_emb of half the features": lambda: rotary(4),
    "apply_rotary_position_emb with fewer key heads": lambda: rotary(8, key_heads=2),
}
