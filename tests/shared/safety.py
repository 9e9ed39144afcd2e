"""What must hold on any device: the user's mistakes, signals, and reading tensors out."""

import copy
import io
import pickle
import signal

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import opshim
from tests.support import rows

_LEFT_ON_THE_CPU = {
    "token ids": lambda x, ids: F.embedding(ids, x),
    "a bag's ids": lambda x, ids: F.embedding_bag(ids[None], x),
    "labels": lambda x, ids: F.cross_entropy(x, ids),
    "an index": lambda x, ids: x.gather(0, ids[None]),
    "a batch": lambda x, ids: F.linear(torch.ones(1, 2), x),
}


@pytest.mark.parametrize("case", _LEFT_ON_THE_CPU)
@pytest.mark.parametrize("options", [{}, {"trace": False}, {"verify": True}], ids=str)
def test_a_tensor_left_on_the_cpu_is_not_the_backends_fault(device, case, options):
    with opshim.patch(report=False, **options) as session:
        try:
            result = _LEFT_ON_THE_CPU[case](torch.eye(2).to(device), torch.tensor([1, 0]))
        except RuntimeError as error:
            assert "device" in str(error)
        else:  # A route that is needed anyway may take it.
            expected = _LEFT_ON_THE_CPU[case](torch.eye(2), torch.tensor([1, 0]))
            torch.testing.assert_close(result.cpu(), expected)
    assert not rows(session.report, status="failed") and not session.report.faults


def test_lazy_zeros_survive_tracing(device):
    with opshim.patch(report=False):
        for where in ("cpu", device):
            x = torch.tensor([-1.0, 2.0]).to(where).requires_grad_()
            (zeros,) = torch.autograd.grad(x.sgn(), x, torch.ones(2).to(where))
            assert torch.allclose(zeros.cpu(), torch.zeros(2))
            assert (zeros + x).tolist() == (x - zeros).tolist() == [-1, 2]


def _saved(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


_READS = {
    "save": _saved,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "deepcopy": copy.deepcopy,
    "numpy": lambda x: torch.from_numpy(x.numpy(force=True)),
    "list": lambda x: torch.tensor(x.tolist(), dtype=x.dtype),
}
_WRITES = {
    "data": lambda x: x.data.mul_(2),
    "ops": lambda x: torch.ops.aten.add_.Scalar(x, 1),
    "foreach": lambda x: torch._foreach_mul_([x], 3),
    "out": lambda x: torch.neg(x.clone(), out=x),
    "statistics": lambda x: F.batch_norm(x.clone(), x[0], x[1], training=True, momentum=0.5),
}


@pytest.mark.parametrize("write", _WRITES)
@pytest.mark.parametrize("view", [torch.view_as_complex, torch.t], ids=["complex", "transposed"])
def test_every_read_of_a_view_sees_every_write(device, view, write):
    def run(where, read):
        x = torch.tensor([[1.0, 2], [3, 6]]).to(where)
        alias = view(x)
        _WRITES[write](x)
        return _READS[read](alias).cpu()

    with opshim.patch(report=False):
        for read in _READS:
            torch.testing.assert_close(run(device, read), run("cpu", read), msg=read)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="there is no SIGALRM")
@pytest.mark.parametrize("options", [{}, {"trace": False}, {"verify": True}], ids=str)
def test_what_a_signal_handler_raises_reaches_the_user(device, options):
    """It is no kernel's failure to rescue, and it must not end the process."""
    raised, caught = [], []

    def time_out(number, frame):
        raised.append(number)
        raise TimeoutError

    before = signal.getsignal(signal.SIGALRM)
    with opshim.patch(report=False, **options) as session:
        model, x = nn.Linear(4, 4).to(device), torch.ones(2, 4).to(device)
        for _ in range(3):
            model(x).lgamma().sum().backward()
        assert signal.signal(signal.SIGALRM, time_out) == before
        for attempt in range(40):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0005 + attempt * 0.00007)
                while len(raised) == attempt:
                    model(x).lgamma().sum().backward()
            except TimeoutError:
                caught.append(attempt)
        assert signal.getsignal(signal.SIGALRM) is time_out
    assert signal.signal(signal.SIGALRM, before) is time_out
    assert len(caught) == 40 and not session.report.faults
    assert torch.is_grad_enabled()
