"""The LSTM and GRU cells. torch calls them on every accelerator, and has no CPU kernel for them.

The workspaces are laid out as CUDA's are, so a backend may have one direction and not the other.
"""

import torch
from torch import Tensor

from opshim.impls.decompositions.common import aten, widen
from opshim.impls.decompositions.registry import decomposes


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return widen(gates) if bias is None else widen(gates) + widen(bias)


def _check(input_gates: Tensor, hidden_gates: Tensor, state: Tensor, gates: int) -> None:
    # There is no other route to raise this, and broadcasting would hide the mistake.
    expected = (*state.shape[:1], gates * state.shape[-1])
    if state.dim() != 2 or input_gates.shape != expected or hidden_gates.shape != expected:
        raise RuntimeError(
            f"a recurrent cell with a state of shape {list(state.shape)} needs gates of shape "
            f"{list(expected)}, not {list(input_gates.shape)} and {list(hidden_gates.shape)}"
        )


@decomposes("_thnn_fused_lstm_cell")
def lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    _check(input_gates, hidden_gates, cx, 4)
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    admit, forget, emit = admit.sigmoid(), forget.sigmoid(), emit.sigmoid()
    candidate = candidate.tanh()
    cy = forget * widen(cx) + admit * candidate
    workspace = torch.cat([admit, forget, candidate, emit], 1)
    return tuple(x.to(input_gates.dtype) for x in (emit * cy.tanh(), cy, workspace))


@decomposes("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(
    grad_hy: Tensor | None,
    grad_cy: Tensor | None,
    cx: Tensor,
    cy: Tensor,
    workspace: Tensor,
    has_bias: bool,
) -> tuple[Tensor | None, ...]:
    if grad_hy is None and grad_cy is None:
        return None, None, None
    admit, forget, candidate, emit = widen(workspace).chunk(4, 1)
    squashed = widen(cy).tanh()
    grad_h = torch.zeros_like(squashed) if grad_hy is None else widen(grad_hy)
    grad_c = aten.tanh_backward(grad_h * emit, squashed)
    if grad_cy is not None:
        grad_c = grad_c + widen(grad_cy)
    grad_gates = torch.cat(
        [
            aten.sigmoid_backward(grad_c * candidate, admit),
            aten.sigmoid_backward(grad_c * widen(cx), forget),
            aten.tanh_backward(grad_c * admit, candidate),
            aten.sigmoid_backward(grad_h * squashed, emit),
        ],
        1,
    )
    dtype = workspace.dtype
    grad_bias = grad_gates.sum(0).to(dtype) if has_bias else None
    return grad_gates.to(dtype), (grad_c * forget).to(cx.dtype), grad_bias


@decomposes("_thnn_fused_gru_cell")
def gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    _check(input_gates, hidden_gates, hx, 3)
    input_reset, input_keep, input_new = _biased(input_gates, input_bias).chunk(3, 1)
    hidden_reset, hidden_keep, hidden_new = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    reset = (input_reset + hidden_reset).sigmoid()
    keep = (input_keep + hidden_keep).sigmoid()
    new = (input_new + reset * hidden_new).tanh()
    state = widen(hx)
    workspace = torch.cat([reset, keep, new, state, hidden_new], 1)
    return tuple(x.to(input_gates.dtype) for x in (new + keep * (state - new), workspace))


@decomposes("_thnn_fused_gru_cell_backward")
def gru_cell_backward(
    grad_hy: Tensor, workspace: Tensor, has_bias: bool
) -> tuple[Tensor | None, ...]:
    reset, keep, new, state, hidden_new = widen(workspace).chunk(5, 1)
    grad = widen(grad_hy)
    grad_state = grad * keep
    grad_keep = aten.sigmoid_backward(grad * (state - new), keep)
    grad_new = aten.tanh_backward(grad * (1 - keep), new)
    grad_reset = aten.sigmoid_backward(grad_new * hidden_new, reset)
    grad_input = torch.cat([grad_reset, grad_keep, grad_new], 1)
    grad_hidden = torch.cat([grad_reset, grad_keep, grad_new * reset], 1)
    biases = (grad_input.sum(0), grad_hidden.sum(0)) if has_bias else (None, None)
    grads = (grad_input, grad_hidden, grad_state, *biases)
    return tuple(None if x is None else x.to(workspace.dtype) for x in grads)
