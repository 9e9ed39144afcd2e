"""Code that names some accelerator, or none, ends up on the chosen device."""

import copy
import io
import pickle
import sys
import threading
from contextlib import ExitStack, contextmanager

import pytest
import torch
import torch.distributed as dist
from torch import nn

import opshim
from opshim._torch.arguments import map_tensors, tensors_in
from opshim.script.steering import steer
from tests.shared.fused_functions import CALLS

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")


@contextmanager
def steered(device):
    with opshim.patch(report=False) as session, ExitStack() as stack:
        steer(stack, device)
        yield session


def in_context(name):
    with torch.device(name):
        return torch.ones(2)


def by_default(name):
    torch.set_default_device(name)
    try:
        return torch.ones(2)
    finally:
        torch.set_default_device(None)


def from_checkpoint(map_location):
    file = io.BytesIO()
    torch.save(torch.ones(2), file)
    file.seek(0)
    return torch.load(file, map_location=map_location)


def from_torchscript(map_location):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(nn.LayerNorm(2)), file)
    file.seek(0)
    return torch.jit.load(file, map_location).weight


def on_directml():
    import torch_directml

    assert torch_directml.is_available()
    return torch.ones(2).to(torch_directml.device(torch_directml.default_device()))


def on_ocl():
    import pytorch_ocl  # noqa: F401

    return torch.ones(2, device=torch.device("ocl:0"))


def in_a_thread():
    made = []
    thread = threading.Thread(target=lambda: made.append(torch.ones(2).cuda()))
    thread.start()
    thread.join()
    return made[0]


WAYS = {
    "cuda()": lambda: torch.ones(2).cuda(),
    "cuda(1)": lambda: torch.ones(2).cuda(1, non_blocking=True),
    "cuda:0": lambda: torch.ones(2).to("cuda:0"),
    "number": lambda: torch.ones(2).to(0),
    "keyword": lambda: torch.ones(2).to(device=torch.device("cuda", 3), dtype=torch.float32),
    "mps": lambda: torch.ones(2, device="mps"),
    "tensor": lambda: torch.tensor([1.0, 1.0], device="cuda"),
    "as_tensor": lambda: torch.as_tensor([1.0, 1.0], device="cuda"),
    "like": lambda: torch.ones_like(torch.zeros(2), device="cuda"),
    "new_ones": lambda: torch.zeros(1).new_ones(2, device="cuda"),
    "FloatTensor": lambda: torch.cuda.FloatTensor([1, 1]),
    "type": lambda: torch.ones(2).type(torch.cuda.FloatTensor),
    "module": lambda: nn.LayerNorm(2).cuda().weight,
    "module.to": lambda: nn.LayerNorm(2).to("mps").weight,
    "constructor": lambda: nn.LayerNorm(2, device="cuda").weight,
    "context": lambda: in_context("cuda"),
    "default": lambda: by_default("cuda"),
    "map_location": lambda: from_checkpoint("cuda:0"),
    "map_location device": lambda: from_checkpoint(torch.device("mps")),
    "map_location dict": lambda: from_checkpoint({"cpu": "cuda:1"}),
    "map_location function": lambda: from_checkpoint(lambda storage, _: storage.cuda(0)),
    "map_location script": lambda: from_torchscript("cuda"),
    "torch_directml": on_directml,
    "pytorch_ocl": on_ocl,
    "pinned": lambda: torch.ones(2, pin_memory=True).pin_memory().cuda(non_blocking=True),
    "thread": in_a_thread,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_named_accelerator_is_the_chosen_device(device, way):
    with steered(device):
        tensor = WAYS[way]()
        assert (tensor.device, tensor.tolist()) == (device, [1, 1])


@pytest.mark.parametrize("case", CALLS)
def test_the_fused_functions_of_torch_directml_run_on_the_chosen_device(device, case):
    name, args = case.partition(" ")[0], CALLS[case]()
    with steered(device):
        import torch_directml

        function = getattr(torch_directml, name)
        found = function(*map_tensors(lambda t: t.to(torch_directml.device()), args))
        assert {tensor.device for tensor in tensors_in([found])} == {device}
        found = map_tensors(torch.Tensor.cpu, found)
    torch.testing.assert_close(found, function(*args), atol=2e-3, rtol=1e-5)


def test_the_cpu_and_meta_are_left_alone(device):
    with steered(device):
        assert torch.ones(2).cuda().to("cpu").is_cpu
        assert from_checkpoint("cpu").is_cpu
        assert in_context("meta").is_meta


def test_the_script_is_told_that_accelerators_exist_and_torch_is_not(device):
    with steered(device):
        assert torch.cuda.is_available() and torch.backends.mps.is_available()
        assert torch.cuda.device_count() == 1
        assert torch.ones(1).cuda().is_cuda
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        torch.cuda.synchronize()
        end.record()
        assert start.elapsed_time(end) > 0
        torch.cuda.random.set_rng_state(torch.cuda.random.get_rng_state())
        with torch.random.fork_rng():
            torch.manual_seed(0)
    assert not torch.cuda.is_initialized()


def test_everything_is_put_back(device):
    def state():
        owners = torch, torch.Tensor, nn.Module, torch.cuda
        return [dict(vars(owner)) for owner in owners], list(sys.meta_path)

    with steered(device):
        on_directml()
    before = state()
    with steered(device):
        on_directml()
    assert state() == before
    assert "torch_directml" not in sys.modules


def test_replaced_functions_still_pickle_and_script(device):
    def padded(x: torch.Tensor) -> torch.Tensor:
        return torch.cat([x, torch.zeros(1)])

    with steered(device):
        assert pickle.loads(pickle.dumps(torch.zeros)) is torch.zeros
        assert torch.jit.script(padded)(torch.ones(1)).tolist() == [1, 0]


@pytest.mark.parametrize("named", [True, False])
def test_a_torchscript_module_trains(device, named):
    plain, x = nn.Linear(2, 2), torch.ones(1, 2)
    scripted = torch.jit.script(copy.deepcopy(plain))
    plain(x).sum().backward()
    with steered(device):
        (scripted.cuda()(x.cuda()) if named else scripted(x)).sum().backward()
        assert scripted.weight.grad.device == device
        torch.testing.assert_close(scripted.weight.grad.cpu(), plain.weight.grad)


def test_a_lazy_module_moves(device):
    with steered(device):
        assert nn.LazyLinear(3).cuda()(torch.ones(2, 4).cuda()).device == device


def test_a_cuda_generator_repeats_itself(device):
    with steered(device):
        draws = [
            torch.rand(3, device="cuda", generator=torch.Generator("cuda").manual_seed(1)).tolist()
            for _ in range(2)
        ]
    assert draws[0] == draws[1]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("old", [False, True])
def test_cuda_autocast_and_scaler(device, old):
    with steered(device):
        model = nn.Linear(2, 1, bias=False).cuda()
        nn.init.ones_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
        scaler = torch.cuda.amp.GradScaler(4.0) if old else torch.amp.GradScaler("cuda", 4.0)
        with torch.cuda.amp.autocast() if old else torch.autocast("cuda"):
            output = model(torch.ones(1, 2).cuda())
        assert output.dtype == torch.float16
        scaler.scale(output.float().sum()).backward()
        assert model.weight.grad.tolist() == [[4, 4]]
        scaler.step(optimizer)
        scaler.update()
        assert model.weight.tolist() == [[0.75, 0.75]]


def test_data_parallel_runs_on_the_one_device(device):
    with steered(device):
        model = nn.DataParallel(nn.Linear(2, 3), device_ids=[0, 1]).cuda()
        assert model(torch.ones(4, 2)).device == device
        assert list(model.state_dict()) == ["module.weight", "module.bias"]


def with_modules():
    model = nn.Sequential(nn.Linear(4, 8, False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
    nn.init.orthogonal_(model[0].weight)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)
    criterion = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2, 3]))
    data = torch.utils.data.TensorDataset(torch.randn(12, 4), torch.randint(3, (12,)))
    total, right = torch.zeros(()), 0
    for x, y in torch.utils.data.DataLoader(data, batch_size=4, shuffle=True):
        output = model(x)
        loss = criterion(output, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.detach()
        right += (output.argmax(1) == y).numpy().sum()
    return model[0].weight, [total.item(), right, model[1].running_mean.tolist()]


def with_bare_tensors():
    weight, x = torch.zeros(3, requires_grad=True), torch.randn(5, 3)
    for _ in range(3):
        loss = (x @ weight - 1).square().mean()
        loss.backward()
        with torch.no_grad():
            weight -= 0.1 * weight.grad
        weight.grad = None
    return weight, loss.detach().numpy().item()


def with_a_packed_sequence():
    lstm, state = nn.LSTM(2, 3), (torch.zeros(1, 2, 3), torch.zeros(1, 2, 3))
    packed = nn.utils.rnn.pack_padded_sequence(torch.randn(4, 2, 2), torch.tensor([4, 2]))
    output, _ = nn.utils.rnn.pad_packed_sequence(lstm(packed, state)[0])
    output.sum().backward()
    return lstm.weight_hh_l0.grad, output.tolist()


def with_a_direct_call_of_forward():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.scale = nn.Embedding(5, 3), nn.Parameter(torch.ones(3))
            self.mask = torch.tensor([True, False, True])

        def forward(self, ids):
            return self.embedding(ids).masked_fill(self.mask, 0) * self.scale + torch.arange(3)

    net = Net()
    output = net.forward(torch.tensor([1, 4]))
    output.backward(torch.ones(2, 3))
    return net.scale.grad, output.tolist()


@pytest.mark.parametrize(
    "script",
    [with_modules, with_bare_tensors, with_a_packed_sequence, with_a_direct_call_of_forward],
)
def test_code_that_names_no_device_is_moved_and_gives_the_same_numbers(device, script):
    torch.manual_seed(0)
    expected = script()
    torch.manual_seed(0)
    with steered(device):
        weight, rest = script()
        assert weight.device == device
        actual = weight.cpu(), rest
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, check_dtype=False)


def test_a_model_that_was_moved_is_saved_whole(device):
    net = nn.Linear(4, 4)
    expected = copy.deepcopy(net.state_dict())
    with steered(device):
        assert net(torch.ones(4)).device == device
        torch.save(net.state_dict(), file := io.BytesIO())
        storage = net.weight.untyped_storage().cpu()
    file.seek(0)
    torch.testing.assert_close(torch.load(file, map_location="cpu"), expected)
    assert storage.tolist() == expected["weight"].untyped_storage().tolist()


def test_a_model_in_shared_memory_is_trained_where_other_processes_see_it(device):
    net = nn.Linear(2, 1).share_memory()
    seen_by_others, before = net.bias.detach(), net.bias.item()
    with steered(device):
        for x in (torch.ones(2), nn.Linear(2, 2)(torch.ones(2))):
            net.zero_grad()
            net(x).sum().backward()
            torch.optim.SGD(net.parameters(), lr=1).step()
    assert seen_by_others.item() == pytest.approx(before - 2, abs=1e-6)


def test_a_model_kept_on_the_cpu_beside_one_on_the_accelerator_stays_there(device):
    with steered(device):
        nn.Linear(2, 2).cuda()
        assert nn.Linear(2, 2)(torch.ones(2)).is_cpu


def test_a_collective_is_staged_through_the_host_and_reported(device, monkeypatch):
    if sys.platform == "linux":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with steered(device) as session:
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        try:
            tensor = torch.ones(2).cuda()
            dist.broadcast(tensor, 0)
            assert tensor.tolist() == [1, 1]
            refusal = pytest.raises(opshim.UnsupportedOpError, match="c10d::allreduce_")
            with refusal, opshim.patch(routes=("decomposition",), report=False):
                dist.all_reduce(tensor)
        finally:
            dist.destroy_process_group()
    found = [(row.op, row.route, row.bytes_copied) for row in session.report.gaps]
    assert found == [("c10d::allreduce_", "none", 0), ("c10d::broadcast_", "cpu", 16)]
