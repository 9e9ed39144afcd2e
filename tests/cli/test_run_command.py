"""`opshim run` behaves as `python` does, on another device."""

import json
import re
from textwrap import dedent

import pytest

from opshim.cli import main
from tests.support import ROOT, require, run_python

SURROUNDINGS = """
import atexit, sys, helper
atexit.register(print, "exit handler")
print(__name__, __file__, __package__, sys.argv, sys.path[0], helper.VALUE)
sys.exit(7)
"""


def opshim_run(folder, *arguments):
    return run_python("-m", "opshim", "run", *arguments, cwd=folder)


@pytest.mark.parametrize("target", [["app/main.py"], ["-m", "app.main"]], ids=["file", "module"])
def test_the_script_sees_what_python_would_show_it(tmp_path, target):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "main.py").write_text(SURROUNDINGS, encoding="utf-8-sig")
    for folder in (tmp_path, tmp_path / "app"):
        (folder / "helper.py").write_text(f"VALUE = {folder.name!r}", encoding="utf-8")
    arguments = [*target, "-o", "two words", "--", "--backend", "-h"]
    plain = run_python(*arguments, cwd=tmp_path)
    done = opshim_run(tmp_path, "--emulate", "ocl", *arguments)
    assert (done.returncode, done.stdout, done.stderr) == (7, plain.stdout, "")


def test_a_failure_shows_the_scripts_own_traceback_and_the_gaps(tmp_path):
    source = "import torch\nprint(torch.ones(2).cuda().erfinv().is_cpu)\n1 / 0\n"
    (tmp_path / "a.py").write_text(source, encoding="utf-8")
    done = opshim_run(tmp_path, "--emulate", "ocl", "--no-trace", "a.py")
    assert (done.returncode, done.stdout) == (1, "False\n")
    assert re.findall(r'File ".*?(\w+\.py)", line (\d+)', done.stderr) == [("a.py", "3")]
    assert "erfinv.out" in done.stderr


def test_workers_are_redirected_and_reported(tmp_path):
    source = """
    import multiprocessing, os, torch

    def work():
        assert torch.ones(2).cuda().erfinv().device.type == "emulated"

    if __name__ == "__main__":
        work()
        for method in {"spawn", "fork"} & set(multiprocessing.get_all_start_methods()):
            worker = multiprocessing.get_context(method).Process(target=work)
            worker.start()
            worker.join()
            print(worker.exitcode)
        os.chdir("..")
    """
    (tmp_path / "a.py").write_text(dedent(source), encoding="utf-8")
    done = opshim_run(tmp_path, "--emulate", "ocl", "-o", "report.json", "a.py")
    assert done.returncode == 0 and set(done.stdout.split()) == {"0"}, done.stderr
    rows = json.loads((tmp_path / "report.json").read_text(encoding="utf-8"))["ops"]
    calls = [row["calls"] for row in rows if row["op"] == "aten::erfinv.out"]
    assert calls == [1 + len(done.stdout.split())]


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ([], "name the script"),
        (["absent.py"], "cannot read absent.py"),
        (["--emulate", "all", __file__], "one profile"),
        (["--no-children", "-m", "torch.distributed.run", "train.py"], "torchrun"),
    ],
)
def test_wrong_usage(capsys, arguments, cause):
    assert main(["run", *arguments]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_stable_baselines3_learns_cartpole(tmp_path):
    require("stable_baselines3")
    script = ROOT / "examples" / "ppo_cartpole.py"
    done = opshim_run(tmp_path, "--emulate", "directml", "--no-trace", script)
    assert done.returncode == 0, done.stderr
    assert int(re.search(r"mean reward (\d+) on emulated:0", done.stdout)[1]) >= 195
