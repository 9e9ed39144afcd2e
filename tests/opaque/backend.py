"""Builds backend.cpp and loads it under torch-directml's name, so DirectML's profile applies."""

import hashlib
import os
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("backend.cpp")
DEVICE = torch.device("privateuseone", 0)


class DeviceModule:
    """What torch-directml's device module has; notably no random state."""

    is_available = staticmethod(lambda: True)
    device_count = staticmethod(lambda: 1)
    default_device = staticmethod(lambda: 0)
    device_name = staticmethod(lambda index: "Opaque test adapter")
    device = staticmethod(lambda index=None: DEVICE)
    has_float64_support = staticmethod(lambda index=0: False)
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16])
    _is_in_bad_fork = staticmethod(lambda: False)
    manual_seed_all = staticmethod(torch.default_generator.manual_seed)


def build(source=SOURCE):
    root = Path(torch.__file__).parent
    digest = hashlib.sha256(source.read_bytes() + f"{root}{torch.__version__}".encode())
    library = Path(tempfile.gettempdir()) / f"opshim-opaque-{digest.hexdigest()[:16]}.so"
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}")
        standard = "-std=c++17" if torch.__version__ < "2.12" else "-std=c++20"
        flags = [standard, "-O0", "-shared", "-fPIC", f"-I{root / 'include'}"]
        flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
        links = [f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu"]
        compiler = os.environ.get("CXX", "c++")
        subprocess.run([compiler, *flags, source, *links, "-o", partial], check=True)
        partial.replace(library)
    return library


def load():
    if "torch_directml" not in sys.modules:
        torch.ops.load_library(build())
        torch._register_device_module("privateuseone", DeviceModule)
        module = sys.modules["torch_directml"] = types.ModuleType("torch_directml")
        for name in vars(DeviceModule):
            if not name.startswith("__"):
                setattr(module, name, getattr(DeviceModule, name))
    return DEVICE


def calls(name):
    """How often a kernel was entered; "fallback" counts torch's C++ CPU fallback."""
    return torch.ops.opaque.calls(name)
