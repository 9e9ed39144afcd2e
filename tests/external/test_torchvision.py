"""torchvision's ops. It needs a torchvision that was built for the installed torch."""

import importlib.util

import pytest

from tests.support import run_python

PROGRAM = """
import sys, torch, opshim

def results(device):
    from torchvision import ops

    torch.manual_seed(0)
    corners = torch.rand(20, 2) * 4
    boxes = torch.cat([corners, corners + 3], 1).to(device)
    kept = ops.nms(boxes, torch.rand(20).to(device), 0.4)
    shapes = (1, 2, 8, 8), (1, 18, 6, 6), (3, 2, 3, 3)
    image, offset, weight = leaves = [torch.randn(s).to(device).requires_grad_() for s in shapes]
    pooled = ops.roi_align(image, [boxes[:3]], 2)
    deformed = ops.deform_conv2d(image, offset, weight)
    grads = torch.autograd.grad(pooled.square().sum() + deformed.square().sum(), leaves)
    assert {x.device.type for x in (kept, pooled, deformed, *grads)} == {device.type}
    return [x.detach().cpu() for x in (kept, pooled, deformed, *grads)]

profile, imported, trace = sys.argv[1:]
if imported == "before":
    import torchvision
device = opshim.emulate(profile)
with opshim.patch(report=False, trace=trace == "traced") as session:
    actual = results(device)
torch.testing.assert_close(actual, results(torch.device("cpu")))
print(*sorted(row.op for row in session.report.ops if row.route == "cpu"))
"""


@pytest.mark.parametrize(
    "case",
    [
        ("bare", "before", "traced"),
        ("bare", "inside", "untraced"),
        ("directml", "inside", "traced"),
    ],
)
def test_detection_ops_and_their_gradients(case):
    if importlib.util.find_spec("torchvision") is None:
        pytest.skip("torchvision is not installed")
    done = run_python(PROGRAM, *case)
    assert done.returncode == 0, done.stderr
    trips = done.stdout.split()
    assert {"torchvision::deform_conv2d", "torchvision::_deform_conv2d_backward"} <= set(trips)
    assert ("torchvision::roi_align" in trips) == ("torchvision::nms" in trips) == ("bare" in case)
