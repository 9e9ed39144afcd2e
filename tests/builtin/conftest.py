import shutil
import sys
from pathlib import Path

import pytest
import torch

from tests.opaque.backend import build
from tests.support import unavailable


@pytest.fixture(scope="session", autouse=True)
def _stand_ins():
    if sys.platform != "linux" or torch.xpu.is_available():
        pytest.skip("the stand-ins are for a Linux torch with neither MPS nor XPU")
    if not shutil.which("c++"):
        unavailable("the stand-ins for MPS and XPU need a C++ compiler")
    torch.ops.load_library(build(Path(__file__).with_name("backend.cpp")))
    with pytest.MonkeyPatch.context() as patch:
        for module in (torch.backends.mps, torch.xpu):
            patch.setattr(module, "is_available", lambda: True)
        patch.setattr(torch.xpu, "_lazy_init", lambda: None)
        patch.setattr(torch.xpu, "current_device", lambda: 0)
        yield


@pytest.fixture(params=["mps", "xpu"])
def device(request):
    return torch.device(request.param, 0)
