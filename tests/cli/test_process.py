"""What importing opshim and ending a process do."""

from tests.support import run_python


def test_importing_opshim_loads_neither_torch_nor_opencl():
    done = run_python("import opshim, sys; print({'torch', 'pyopencl'} & set(sys.modules))")
    assert done.stdout.strip() == "set()"


def test_a_patch_that_is_never_left_reports_at_exit_and_loads_nothing_heavy():
    done = run_python(
        """
import opshim, sys, torch
device = opshim.emulate("bare")
opshim.patch().__enter__()
torch.ones(2).to(device).exp()
print({"torch._dynamo", "pyopencl", "yaml"} & set(sys.modules))
"""
    )
    assert (done.returncode, done.stdout.strip()) == (0, "set()")
    assert "aten::exp.out" in done.stderr
    assert "Traceback" not in done.stderr
