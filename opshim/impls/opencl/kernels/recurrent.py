"""The fused LSTM and GRU cells, which torch calls on every accelerator."""

from collections.abc import Sequence

from torch import Tensor

from opshim.impls.opencl.kernels._checks import expect, expect_floats
from opshim.impls.opencl.runtime.api import aten, empty, kernel, program

Maybe = Tensor | None
_ABSENT = None, 2, 1


def _cell(
    name: str, state: Tensor, widths: Sequence[int], *inputs: tuple[Maybe, int, int]
) -> tuple[Tensor, ...]:
    """Launches a kernel. Inputs come with their rank; all widths count the state's own."""
    expect(state.dim() == 2, "a state with two dimensions")
    rows, width = state.shape
    expect_floats(state, *(tensor for tensor, _, _ in inputs))
    for tensor, rank, gates in inputs:
        shape = (rows, gates * width)[-rank:]
        expect(tensor is None or tensor.shape == shape, f"a tensor of shape {list(shape)}")
    given = [None if tensor is None else tensor.contiguous() for tensor, _, _ in inputs]
    results = tuple(empty((rows, gates * width), state.dtype) for gates in widths)
    count = rows * width
    program("kernels/recurrent.cl", T=state.dtype).each(name, count, *results, *given, count, width)
    return results


@kernel(aten._thnn_fused_lstm_cell.default)
def lstm_cell(
    input: Tensor, hidden: Tensor, cx: Tensor, input_bias: Maybe = None, hidden_bias: Maybe = None
) -> tuple[Tensor, ...]:
    biases = (input_bias, 1, 4), (hidden_bias, 1, 4)
    return _cell("lstm", cx, (1, 1, 4), (input, 2, 4), (hidden, 2, 4), (cx, 2, 1), *biases)


@kernel(aten._thnn_fused_lstm_cell_backward_impl.default)
def lstm_cell_backward(
    grad_hy: Maybe, grad_cy: Maybe, cx: Tensor, cy: Tensor, kept: Tensor, has_bias: bool
) -> tuple[Maybe, ...]:
    if grad_hy is None and grad_cy is None:
        return None, None, None
    states = [(tensor, 2, 1) for tensor in (grad_hy, grad_cy, cx, cy)]
    grad_gates, grad_cx = _cell(
        "lstm_backward", cx, (4, 1), *states, (kept, 2, 4), _ABSENT, _ABSENT
    )
    return grad_gates, grad_cx, grad_gates.sum(0) if has_bias else None


@kernel(aten._thnn_fused_gru_cell.default)
def gru_cell(
    input: Tensor, hidden: Tensor, hx: Tensor, input_bias: Maybe = None, hidden_bias: Maybe = None
) -> tuple[Tensor, ...]:
    biases = (input_bias, 1, 3), (hidden_bias, 1, 3)
    return _cell("gru", hx, (1, 5), (input, 2, 3), (hidden, 2, 3), (hx, 2, 1), *biases)


@kernel(aten._thnn_fused_gru_cell_backward.default)
def gru_cell_backward(grad: Tensor, kept: Tensor, has_bias: bool) -> tuple[Maybe, ...]:
    grads = _cell("gru_backward", grad, (3, 3, 1), (grad, 2, 1), (kept, 2, 5), _ABSENT)
    return *grads, *(each.sum(0) if has_bias else None for each in grads[:2])
