"""What `torch.cuda`, `torch.mps` and `torch.accelerator` do for a device that is none of them."""

import inspect
from contextlib import AbstractContextManager

import pytest
import torch

import opshim
from tests.support import require

NAMESPACES = [
    *("cuda", "cuda.memory", "cuda.random", "cuda.streams", "cuda.graphs", "cuda.nvtx"),
    *("cuda.profiler", "cuda.nccl", "cuda.tunable", "mps", "mps.profiler"),
    *("accelerator", "accelerator.memory", "accelerator.random"),
]
#: Scripts rely on these, so a refusal will not do.
MUST_WORK = {
    *("is_available", "synchronize", "current_stream", "Stream", "Event", "stream", "device"),
    *("mem_get_info", "get_memory_info", "memory_stats", "memory_summary", "empty_cache"),
    *("get_rng_state", "set_rng_state", "seed", "initial_seed", "get_device_properties"),
    *("is_bf16_supported", "is_tf32_supported", "range", "get_device_capability", "FloatTensor"),
}


def module_at(path):
    module = torch
    for part in path.split("."):
        module = getattr(module, part, None)
    return module


def public_calls(path, device):
    """The name of each public function and class, with arguments for it."""
    module = module_at(path)
    if module is None:
        return []
    state = torch.get_device_module(device).get_rng_state() if device.type != "cpu" else None
    state = torch.get_rng_state() if state is None else state
    values = {"new_state": state, "new_states": [state], "fraction": 1.0, "msg": "a", "tensors": []}
    values |= {"stream": torch.Stream(device), "obj": torch.ones(1, device=device)}
    calls = []
    for name, value in vars(module).items():
        is_own = getattr(value, "__module__", None) == module.__name__ and name[0] != "_"
        is_public = is_own or name in getattr(module, "__all__", ())
        is_error = isinstance(value, type) and issubclass(value, Exception)
        if is_public and callable(value) and not is_error:
            calls.append((name, [values.get(wanted, 0) for wanted in required(value)]))
    return calls


def required(function):
    try:
        parameters = inspect.signature(
            function.__init__ if isinstance(function, type) else function
        )
    except ValueError:
        return []
    return [
        p.name
        for p in parameters.parameters.values()
        if p.default is p.empty and p.kind < p.VAR_POSITIONAL and p.name != "self"
    ]


def call(path, name, args):
    """What is wrong with this call, if anything."""
    try:
        result = getattr(module_at(path), name)(*args)
        if isinstance(result, AbstractContextManager):
            with result:
                pass
    except opshim.DeviceError as error:
        if name in MUST_WORK or "opshim" not in str(error) or ". " not in str(error):
            return f"{path}.{name}: {error}"
    except Exception as error:
        return f"{path}.{name}: {error!r}"
    return None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("on_cpu", [False, True], ids=["device", "cpu"])
def test_every_public_name_works_or_names_the_way_out(device, on_cpu):
    chosen = torch.device("cpu") if on_cpu else device
    was_initialized = torch.cuda.is_initialized()
    with opshim.patch(report=False):
        calls = [(path, *each) for path in NAMESPACES for each in public_calls(path, chosen)]
    assert len(calls) > 150
    with opshim.redirect(chosen, report=False):
        wrong = list(filter(None, (call(*each) for each in calls)))
        assert not wrong, "\n".join(wrong)
    assert torch.cuda.is_initialized() == was_initialized


@pytest.mark.filterwarnings("ignore")
def test_torch_accelerator_works_under_a_plain_patch(device):
    with opshim.patch(report=False):
        paths = [path for path in NAMESPACES if path.startswith("accelerator")]
        calls = [(path, *each) for path in paths for each in public_calls(path, device)]
        wrong = list(filter(None, (call(*each) for each in calls)))
        assert not wrong, "\n".join(wrong)
        assert torch.accelerator.current_accelerator().type == device.type
        assert torch.float32 in torch.accelerator.get_device_capability()["supported_dtypes"]


@pytest.mark.parametrize("owner", [torch, torch.cuda], ids=["torch", "cuda"])
def test_streams_and_events_order_and_time_work(device, owner):
    with opshim.redirect(device, report=False):
        side, start = owner.Stream(device="cuda"), owner.Event(enable_timing=True)
        assert isinstance(side, torch.Stream) and isinstance(start, torch.Event)
        assert side.device == start.device == device
        start.record()
        side.wait_stream(torch.accelerator.current_stream("cuda"))
        with side, torch.cuda.stream(torch.Stream()):
            x = torch.ones(2, device="cuda")
            x.record_stream(side)
        end = side.record_event()
        torch.Stream().wait_event(end)
        end.synchronize()
        assert side.query() and end.query() and start.elapsed_time(end) > 0
        assert x.tolist() == [1, 1]


def test_the_memory_in_use_is_counted(device):
    size = 2**22
    with opshim.redirect(device, report=False):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        x = torch.empty(size, dtype=torch.uint8, device="cuda")
        held = torch.cuda.memory_allocated()
        assert held == torch.accelerator.memory_allocated() == torch.mps.current_allocated_memory()
        del x
        assert held - torch.cuda.memory_allocated() >= size
        assert torch.accelerator.max_memory_allocated() >= max(held, before)
        free, total = torch.cuda.mem_get_info()
        assert 0 < free < total == torch.cuda.get_device_properties(0).total_memory
        assert total == torch.accelerator.get_memory_info()[1]


def test_the_random_state_replays_the_devices_numbers(device):
    with opshim.redirect(device, report=False):
        torch.cuda.manual_seed(7)
        assert torch.cuda.initial_seed() == torch.cuda.default_generators[0].initial_seed() == 7
        state = torch.cuda.get_rng_state()
        first = torch.rand(4, device="cuda").tolist()
        assert torch.rand(4, device="cuda").tolist() != first
        torch.cuda.set_rng_state_all([state])
        assert torch.rand(4, device="cuda").tolist() == first


def test_safetensors_loads_onto_the_device_by_its_name(device, tmp_path):
    library, files = require("safetensors"), require("safetensors.torch")
    weight, path = torch.arange(6.0).view(3, 2), tmp_path / "a.safetensors"
    files.save_file({"w": weight}, path, metadata={"a": "b"})
    with opshim.patch(report=False), library.safe_open(path, "pt", device=device.type) as file:
        assert (file.keys(), file.metadata()) == (["w"], {"a": "b"})
        whole, part = files.load_file(path, str(device))["w"], file.get_slice("w")[1:]
        assert whole.device == part.device == device and files.load_file(path)["w"].is_cpu
        assert (whole.tolist(), part.tolist()) == (weight.tolist(), weight[1:].tolist())
