"""What importing opshim and ending a process do."""

import time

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


KILLED = """
import multiprocessing, os, signal, sys, tempfile

if __name__ == "__main__":
    spools = lambda: [name for name in os.listdir(tempfile.gettempdir()) if "opshim-" in name]
    before = spools()
    worker = multiprocessing.Process(target=int)
    worker.start()
    worker.join()
    print(len(before), len(spools()), flush=True)
    os.kill(os.getpid(), signal.SIGTERM)
"""


def test_a_terminated_run_leaves_no_temporary_file(tmp_path):
    (tmp_path / "a.py").write_text(KILLED, encoding="utf-8")
    command = "-m", "opshim", "run", "--emulate", "bare", "a.py"
    done = run_python(*command, cwd=tmp_path, env={"TMPDIR": str(tmp_path)})
    assert done.returncode and done.stdout.split() == ["0", "1"], done.stderr
    deadline = time.monotonic() + 60
    while list(tmp_path.glob("opshim-*")):
        assert time.monotonic() < deadline
        time.sleep(0.05)
