"""`opshim selftest`."""

import json

import pyopencl as cl
import pytest
import torch

from opshim.cli import main
from opshim.impls.opencl.runtime import api, vendors
from opshim.tools.selftest import examination
from opshim.tools.selftest.checks import normal
from tests.opencl.parity import as_on_a_gpu


def test_wrong_and_failing_kernels_are_named_and_the_rest_still_run(monkeypatch, capsys):
    checks = {
        "lying": (lambda x: x + (not x.is_cpu), normal(3)),
        "missing": (torch.special.airy_ai, normal(3)),
        "sound": (torch.neg, normal(3)),
    }
    monkeypatch.setattr(examination, "CHECKS", checks)
    assert main(["selftest", "--format", "markdown"]) == 1
    table = capsys.readouterr().out
    assert "3 of 5 checks passed. Not right: lying, missing." in table
    assert all(words in table for words in ("3 of 3 differ", "airy", "GFLOP/s", "GB/s"))


@pytest.mark.parametrize(("name", "said"), [("vulkan", "opshim opinfo"), ("opencl:99", "opencl:0")])
def test_another_device_is_refused(capsys, name, said):
    assert main(["selftest", "--backend", name]) == 2
    assert said in capsys.readouterr().err


@pytest.mark.slow
def test_all_checks_pass_on_a_gpu_without_float64_and_with_32_kb(monkeypatch, capsys):
    runtime = api.current()
    monkeypatch.setattr(runtime, "programs", {})
    monkeypatch.setattr(examination, "_product_speed", lambda device: "too slow on a CPU")
    with as_on_a_gpu(fp64=False, local_bytes=32 << 10, group=256, family=vendors.OTHER):
        status = main(["selftest", "--format", "json"])
    results = json.loads(capsys.readouterr().out)["results"]
    assert [result for result in results if result["status"] != "right"] == []
    assert status == 0
    asked = cl.kernel_work_group_info.LOCAL_MEM_SIZE
    kernels = {k for program in runtime.programs.values() for k in program._kernels.values()}
    assert "attend_backward" in {kernel.function_name for kernel in kernels}
    assert max(kernel.get_work_group_info(asked, runtime.device) for kernel in kernels) <= 32 << 10
