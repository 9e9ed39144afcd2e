"""pytorch_dlprim, which is built from source. Put its `pytorch_ocl` on PYTHONPATH."""

import importlib.util

import pytest

from tests.support import run_python

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("pytorch_ocl") is None, reason="pytorch_ocl is not on the path"
)

TRAIN = """
import sys, torch, opshim
from benchmarks import workloads

device = opshim.device("ocl")
name = sys.argv[1]
# Once pytorch_ocl is imported, even Adam on the CPU needs the patch.
with opshim.patch(report=False, trace=False):
    on_cpu = workloads.make_step(name, "cpu", small=True)
    expected = [on_cpu() for _ in range(4)]
# On PoCL its reductions do not compile. Untraced, the first run's report has to say so.
saved = sys.argv[2]
for options in ({"report": saved}, {"trace": False, "faults": saved}, {"verify": True}):
    with opshim.patch(**{"report": False} | options) as session:
        step = workloads.make_step(name, device, small=True)
        losses = [step().cpu() for _ in range(4)]
    torch.testing.assert_close(losses, expected, rtol=1e-5, atol=0, msg=lambda m: f"{options} {m}")
    print(options, [(r.op, r.status, r.route) for r in session.report.gaps], flush=True)
"""

KNOWN_FAULTS = """
import torch, opshim
from torch.nn import functional as F
from opshim._torch.arguments import map_tensors

device = opshim.device("ocl")
x, labels = torch.randn(4, 6), torch.tensor([1, -100, 0, 5])

def loss_and_gradient(d):
    leaf = x.clone().to(d).requires_grad_()
    loss = F.cross_entropy(leaf, labels.to(d))
    return loss, torch.autograd.grad(loss, leaf)[0]

def written(d, write):
    target = x.clone().to(d)
    write(target)
    return target

cases = {
    "logsumexp": lambda d: x.to(d).logsumexp(1),
    "group norm": lambda d: F.group_norm(x.to(d)[None], 2),
    "strided fill": lambda d: written(d, lambda t: (t[:, 1].fill_(2), t[:, 3].zero_())),
    "broadcasting copy": lambda d: written(d, lambda t: t[:, :2].copy_(x[0, :2].to(d))),
    "integer division": lambda d: labels.to(d) / labels.to(d).add(7),
    "softmax over dim 0": lambda d: x.to(d).softmax(0),
    "ignored targets": loss_and_gradient,
    "float to bool": lambda d: (x / 9).to(d).bool(),
    "integer times a half": lambda d: labels.to(d) * 0.5,
    "round": lambda d: (torch.arange(6) + 0.5).to(d).round(),
    "empty out": lambda d: torch.cumsum(x.to(d), 0, out=torch.empty(0, device=d)),
    "unfold": lambda d: written(d, lambda t: t.unfold(1, 2, 3).fill_(7)),
}
for trace in (True, False):
    for name, case in cases.items():
        with opshim.patch(report=False, trace=trace):
            result = map_tensors(torch.Tensor.cpu, case(device))
        torch.testing.assert_close(result, case("cpu"), msg=lambda m: f"{name}, {trace}: {m}")
"""

SLOW_KERNELS = """
import copy, torch, opshim
from benchmarks import workloads
from tests.cli.slow_kernels import apply_rules_to_small_calls

device = opshim.device("ocl")
apply_rules_to_small_calls(device)
model, tokens, targets = workloads.build("gpt", small=True)
model(tokens, targets).backward()
with opshim.patch(report=False) as session:
    moved = copy.deepcopy(model).to(device)
    for _ in range(4):  # the last ones are replayed
        moved.zero_grad()
        moved(tokens.to(device), targets.to(device)).backward()
        gradients = [p.grad.cpu() for p in moved.parameters()]
        torch.testing.assert_close(gradients, [p.grad for p in model.parameters()])
taken = {row.op for row in session.report.ops if row.is_for_speed}
assert {"aten::linear", "aten::mm", "aten::scaled_dot_product_attention"} <= taken, taken
"""


def test_its_slow_kernels_are_outrun_with_the_cpus_gradients():
    done = run_python(SLOW_KERNELS, timeout=3000)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("name", ["policy", "lstm", "unet"])
def test_a_workload_trains_with_the_cpus_losses(name, tmp_path):
    done = run_python(TRAIN, name, tmp_path / "report.json", timeout=3000)
    print(done.stdout)
    assert done.returncode == 0, done.stderr[-3000:]


def test_its_known_faults_are_routed_around():
    done = run_python(KNOWN_FAULTS, timeout=3000)
    assert done.returncode == 0, done.stderr[-3000:]
