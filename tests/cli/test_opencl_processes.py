"""Uses of OpenCL that need a process of their own."""

from pathlib import Path

from tests.support import run_python


def succeeds(code, **options):
    done = run_python(code, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_gaps_run_in_place_on_a_foreign_buffer(opencl_runtime):
    succeeds("""
import torch, opshim
from tests.cli.foreign_backend import copies, device

def work(x, out):
    x.add_(2)
    x[1:, ::2].sqrt_()
    torch.amax(x.t()[1:], 1, out=out)
    y = x.add_(1).log()
    return x, out, y.add_(3), x[:, 1:].cumsum(0)

for _ in range(4):  # the last ones are replayed
    host = torch.rand(4, 6)
    x, out = host.to(device), torch.empty(0, device=device)
    copies.clear()
    with opshim.patch(report=False, faults=False) as session:
        results = work(x, out)
    assert not copies
    torch.testing.assert_close([t.cpu() for t in results], list(work(host, torch.empty(0))))
gaps = session.report.gaps
assert len(gaps) == 4 and {(row.route, row.bytes_copied) for row in gaps} == {("opencl", 0)}, gaps
""")


def test_slow_kernels_of_a_foreign_backend_are_outrun(opencl_runtime):
    done = run_python(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).with_name("slow_kernels.py")
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_other_routes_work_with_no_opencl_runtime():
    output = succeeds("""
import sys
sys.modules["pyopencl"] = None
import torch, opshim
from opshim.impls.opencl.interop import staging

try:
    opshim.device("opencl")
except opshim.DeviceError as error:
    print(error)
staging.repays = lambda *call: True
x = torch.ones(2, 2).to(opshim.emulate("bare"))
with opshim.patch(report=False) as session:
    assert (x @ x).tolist() == [[2, 2], [2, 2]]
assert {row.route for row in session.report.gaps} == {"cpu"}
""")
    assert "pip install opshim[pocl]" in output
