"""A device in pure Python has no allocator and no C++ guard. Neither may cost the process."""

import copy
import io
import pickle
import types
from contextlib import ExitStack

import pytest
import torch

import opshim
from opshim.compat import device_module
from tests.support import run_python

INTERRUPTED = """
import _thread, signal, threading, time, torch, opshim

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
torch.ones(1, requires_grad=True).sum().backward()  # Autograd has now counted its devices.
device = opshim.emulate("directml")
x = torch.ones(2, device=device, requires_grad=True)
stopped = 0
for trace in (True, False):
    with opshim.patch(report=False, trace=trace):
        x.lgamma().sum().backward()
        for attempt in range(40):
            try:
                threading.Timer(0.001 + attempt * 0.0003, _thread.interrupt_main).start()
                for _ in range(2000):
                    (x * x + x).lgamma().sum().backward()
            except KeyboardInterrupt:
                stopped += 1
        try:
            # No bytecode runs between the signal and torch's first call to the device guard.
            fresh = x.detach().requires_grad_()
            list(zip(map(_thread.interrupt_main, [2]), map(torch.mul, [fresh], [fresh])))
            time.sleep(3600)  # Longer than the test may take: the signal has to end it.
        except KeyboardInterrupt:
            stopped += 1
        x.grad = None
        (x * 3).sum().backward()
print(stopped, x.grad.tolist())
try:
    x.lgamma()
except NotImplementedError:
    print("removed")
"""


def test_ctrl_c_at_any_moment_raises_and_leaves_the_device_usable():
    done = run_python(INTERRUPTED, timeout=200)
    assert done.stdout.split("\n")[:2] == ["82 [3.0, 3.0]", "removed"], done.stderr
    assert done.returncode == 0


def test_storages(device):
    with opshim.patch(report=False):
        x = torch.arange(2, dtype=torch.int16).to(device)
        storage = x.untyped_storage()
        assert storage.clone().device == storage.new().device == device
        assert torch.UntypedStorage([1, 2], device=device).tolist() == [1, 2]
        assert storage.resize_(64).nbytes() == 64 and x.tolist() == [0, 1]
        storage.byteswap(torch.int16)
        assert x.tolist() == [0, 256]
        with pytest.raises(RuntimeError, match="there is no emulated:1"):
            torch.UntypedStorage(1, device="emulated:1")
    assert torch.UntypedStorage(3).resize_(5).new().device.type == "cpu"


def test_copies_keep_shared_memory_shared():
    device = opshim.emulate("vulkan")
    x = torch.arange(4.0).to(device)
    buffer = io.BytesIO()
    with opshim.patch(report=False):
        torch.save([x, x[2:]], buffer)
        buffer.seek(0)
        for whole, part in (copy.deepcopy([x, x[2:]]), torch.load(buffer)):
            part.zero_()
            assert (whole.device, whole.tolist()) == (device, [0, 1, 0, 0])
        assert pickle.loads(pickle.dumps(x)).tolist() == [0, 1, 2, 3]


def test_torch_accelerator(device):
    torch.accelerator.synchronize()
    torch.accelerator.empty_cache()
    assert torch.accelerator.current_accelerator(check_available=True).type == device.type


def test_a_module_that_can_only_seed_gets_a_random_state(monkeypatch):
    """pytorch_dlprim's module is like this one."""
    generator = torch.Generator()
    module = types.SimpleNamespace(manual_seed_all=generator.manual_seed)
    monkeypatch.setattr(torch, "seeded", module, raising=False)
    with ExitStack() as stack:
        spec = types.SimpleNamespace(shares_cpu_generator=False)
        backend = types.SimpleNamespace(device_type="seeded", device=torch.device("cpu"), spec=spec)
        device_module.install(stack, backend)
        assert module.is_available()
        draws = []
        for _ in range(2):
            state = module.get_rng_state()
            draws.append(torch.rand(3, generator=generator).tolist())
            module.set_rng_state(state)
            assert torch.rand(3, generator=generator).tolist() == draws[-1]
        assert draws[0] != draws[1]
    assert list(vars(module)) == ["manual_seed_all"]
