"""Everything in a training loop that is not a kernel."""

import copy
import io
import pickle
import sys
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import opshim
from tests.support import run_python, train


@pytest.fixture(params=[True, False], ids=["traced", "untraced"])
def patched(request, device):
    with opshim.patch(report=False, trace=request.param) as session:
        yield session


def close(got, expected, **tolerances):
    torch.testing.assert_close(got.detach().cpu(), expected.detach(), **tolerances)


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))


def tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    return model


def reloaded(value, save=None, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, **(save or {}))
    buffer.seek(0)
    return torch.load(buffer, **{"weights_only": True, **options})


def test_moving_keeps_ties_optimizers_hooks_and_attributes(device, patched):
    def run(device):
        torch.manual_seed(0)
        model, seen = tied(), []
        weight = model[0].weight
        weight.label = "embedding"
        handle = weight.register_hook(lambda grad: grad * 2)
        weight.register_post_accumulate_grad_hook(lambda p: seen.append(p is weight))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model.to(device)
        assert model[0].weight is model[1].weight is weight
        assert (weight.device, weight.label, type(weight)) == (device, "embedding", nn.Parameter)
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.tensor([0, 3], device=device)).square().mean().backward()
            optimizer.step()
            handle.remove()
        assert seen == [True, True]
        model.cpu()
        assert model[1].weight is weight and weight.is_cpu and weight.grad.is_cpu
        return weight, weight.grad

    torch.testing.assert_close(run(device), run(torch.device("cpu")))


def test_moving_takes_gradients_along_and_spares_held_views(device, patched):
    model = mlp()
    loss = model(torch.ones(1, 4)).sum()
    loss.backward(retain_graph=True)
    weight = model[0].weight
    row, grad, values = weight[0], weight.grad, weight.grad.clone()
    model.to(device)
    assert weight.grad is grad and grad.device == device
    close(grad, values)
    close(weight[0], row)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*")
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_weight_norm_trains_after_a_move(device, patched, norm):
    def run(device):
        torch.manual_seed(0)
        model = norm(nn.Linear(3, 2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model.to(device)
        for _ in range(2):
            model(torch.ones(2, 3, device=device)).square().sum().backward()
            optimizer.step()
        return [p.detach().cpu() for p in model.parameters()]

    torch.testing.assert_close(run(device), run("cpu"))


def test_other_ways_to_move(device, patched):
    lazy = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d()).to(device)
    assert lazy(torch.ones(2, 3, device=device)).device == lazy[0].weight.device == device
    assert nn.Linear(2, 2, device="meta").to_empty(device=device).weight.device == device
    weight = nn.Parameter(torch.ones(2))
    weight.data = weight.data.to(device)
    assert weight.device == device and weight.requires_grad and weight.is_leaf
    with torch.device(device):
        assert torch.empty(1).device == nn.Linear(1, 1).weight.device == device


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_a_script_module_moves(device, patched):
    model, tokens = torch.jit.script(tied()), torch.tensor([0, 3])
    expected, (weight,) = model(tokens), model.parameters()
    got = model.to(device)(tokens.to(device))
    close(got, expected)
    got.sum().backward()
    assert [p is weight for p in model.parameters()] == [True] and weight.grad.device == device


def test_inference_mode(device, patched):
    model, x = mlp(), torch.randn(2, 3, 4)
    expected, table = model(x), torch.arange(6.0).to(device)
    model.to(device)
    with torch.inference_mode():
        got, part = model(x.to(device)), table[2:4]
    assert not got.requires_grad
    close(got, expected)
    assert part.tolist() == [2, 3]


def test_autocast_lowers_products_and_keeps_losses_in_float32(device, patched):
    model, x, y = mlp(), torch.randn(8, 4), torch.randn(8, 2)
    expected = F.mse_loss(model(x), y)
    model.to(device)
    with torch.autocast(device.type, dtype=torch.float16):
        output = model(x.to(device))
        loss = F.mse_loss(output, y.to(device))
        assert (x @ x.T).dtype == torch.float32
    assert (output.dtype, loss.dtype) == (torch.float16, torch.float32)
    close(loss, expected, rtol=5e-3, atol=0)
    loss.backward()
    assert model[0].weight.grad.dtype == torch.float32


def test_grad_scaler_steps_and_skips_an_overflow(device, patched):
    weight = nn.Parameter(torch.ones(2, device=device))
    optimizer = torch.optim.SGD([weight], lr=0.25)
    scaler = torch.amp.GradScaler(device.type, init_scale=8.0)
    for factor in (1.0, float("inf")):
        optimizer.zero_grad()
        scaler.scale((weight * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (weight.tolist(), scaler.get_scale()) == ([0.75, 0.75], 4.0)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_replays_dropout(device, patched, reentrant):
    x = torch.ones(64, device=device, requires_grad=True)
    y = checkpoint(lambda t: F.dropout(t, 0.5) * t, x, use_reentrant=reentrant)
    torch.rand(3, device=device)
    y.sum().backward()
    assert set(y.tolist()) == {0, 2}
    close(x.grad, 2 * y.cpu())


def test_double_backward(device, patched):
    x = torch.randn(5, 4)

    def penalty(model, device):
        inputs = x.clone().to(device).requires_grad_()
        (slope,) = torch.autograd.grad(model(inputs).square().sum(), inputs, create_graph=True)
        return slope.square().sum()

    model = mlp()
    torch.testing.assert_close(train(model, penalty, device), train(model, penalty, "cpu"))


def test_seeding_and_forking(device, patched):
    def draw():
        return torch.randn(4, device=device).tolist()

    torch.manual_seed(3)
    first, second = draw(), draw()
    torch.manual_seed(3)
    assert draw() == first != second
    with torch.random.fork_rng(devices=[0], device_type=device.type):
        inside = draw()
    assert draw() == inside


def test_generator(device, patched):
    generator = torch.Generator(device).manual_seed(5)
    # DirectML has a generator of its own, which is one of the CPU's and says so.
    is_directml = "torch_directml_native" in sys.modules
    assert generator.device.type == ("cpu" if is_directml else device.type)
    assert isinstance(generator, torch.Generator)
    assert torch.Generator().device.type == "cpu"
    state, untouched = generator.get_state(), torch.get_rng_state()
    draws = [torch.rand(4, device=device, generator=generator).tolist() for _ in range(2)]
    generator.set_state(state)
    assert torch.rand(4, device=device, generator=generator).tolist() == draws[0] != draws[1]
    order = torch.randperm(5, device=device, generator=generator)
    assert sorted(order.tolist()) == [0, 1, 2, 3, 4]
    assert torch.equal(torch.get_rng_state(), untouched)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("workers", [0, 1 if sys.platform == "win32" else 2])  # Each loads torch.
def test_data_loader_with_pinned_memory(device, patched, workers):
    data = TensorDataset(torch.arange(8.0))
    loader = DataLoader(data, batch_size=4, num_workers=workers, pin_memory=True)
    sums = [batch.to(device, non_blocking=True).sum() for (batch,) in loader]
    assert [total.item() for total in sums] == [6, 22]


def test_pinning_and_non_blocking_copies(device, patched):
    x = torch.arange(3.0).pin_memory().to(device, non_blocking=True)
    host = x.to("cpu", non_blocking=True)
    getattr(getattr(torch, device.type), "synchronize", lambda: None)()
    assert host.tolist() == [0, 1, 2]


def test_deepcopy(device, patched):
    model = tied().to(device)
    model.register_buffer("steps", torch.arange(3).to(device))
    twin = copy.deepcopy(model)
    assert twin[0].weight is twin[1].weight is not model[0].weight
    model.steps.zero_()
    assert (twin.steps.device, twin.steps.tolist()) == (device, [0, 1, 2])


def test_printing(device, patched):
    x = torch.tensor([0.5, -1e-3])
    assert repr(x.to(device)) == f"{repr(x)[:-1]}, device='{device}')"
    assert f"{x.to(device)[0]:.2f}" == "0.50"
    assert "..." in str(torch.zeros(2000).to(device))
    assert not any("float64" in row.reason for row in patched.report.ops)


def test_a_tensor_subclass_keeps_its_class(device, patched):
    class Image(torch.Tensor):
        pass

    got = (torch.ones(2).as_subclass(Image) * 2).to(device) + 1
    assert (type(got), got.device, got.tolist()) == (Image, device, [3, 3])


def test_legacy_new(device, patched):
    x = torch.ones(3, dtype=torch.int64).to(device)
    for args in ((), (2, 3), ([1, 2],), (torch.Size([2]),), (x,)):
        made = x.new(*args)
        like = x.cpu().new(*(a.cpu() if a is x else a for a in args))
        assert (made.device, made.dtype, made.shape) == (device, like.dtype, like.shape)
    assert x.new([1, 2]).tolist() == [1, 2]


@pytest.mark.parametrize("zipped", [True, False])
def test_save_and_load(device, patched, zipped):
    save = {"_use_new_zipfile_serialization": zipped}
    values = {"a": torch.randn(2, 3).T, "b": torch.arange(4)[1:], "c": torch.ones(0)}
    values["d"] = nn.Parameter(torch.randn(2))
    moved = {name: value.to(device) for name, value in values.items()}
    moved["d"] = nn.Parameter(moved["d"])
    for source, location, expected in (
        (moved, None, device),
        (moved, "cpu", torch.device("cpu")),
        (values, device, device),
        (values, {"cpu": str(device)}, device),
    ):
        loaded = reloaded(source, save, map_location=location)
        assert isinstance(loaded["d"], nn.Parameter) and loaded["d"].requires_grad
        for name, value in values.items():
            assert loaded[name].device == expected
            close(loaded[name], value)
    close(pickle.loads(pickle.dumps(moved["a"])), values["a"])


def test_training_resumes_from_a_checkpoint(device, patched):
    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(2, 4, device=device)).square().sum().backward()
        optimizer.step()

    first, second = ((m, torch.optim.Adam(m.parameters())) for m in (mlp().to(device), mlp()))
    second[0].to(device)
    step(*first)
    saved = reloaded([part.state_dict() for part in first], map_location=device)
    for part, state in zip(second, saved, strict=True):
        part.load_state_dict(state)
    step(*first), step(*second)
    close(second[0][0].weight, first[0][0].weight.cpu())


def test_a_checkpoint_opens_without_opshim(device, tmp_path):
    with opshim.patch(report=False):
        x = torch.arange(3.0).to(device)
        torch.save([x, nn.Parameter(x), x.to_sparse(), x.double()], tmp_path / "saved.pt")
    done = run_python(
        "import sys, torch\nsys.modules['opshim'] = None\n"
        "saved = torch.load('saved.pt', map_location='cpu', weights_only=True)\n"
        "print([t.to_dense().tolist() for t in saved])",
        cwd=tmp_path,
    )
    assert done.stdout.strip() == str([[0.0, 1.0, 2.0]] * 4), done.stderr


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_exception_in_backward_reaches_the_caller(device, patched, error):
    class Faulty(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)

        @staticmethod
        def backward(ctx, grad):
            raise error("from backward")

    x = torch.ones(2, device=device, requires_grad=True)
    hooked = x * 2
    hooked.register_hook(lambda grad: Faulty.backward(None, grad))
    for y in (Faulty.apply(x), hooked, checkpoint(Faulty.apply, x, use_reentrant=True)):
        with pytest.raises(error, match="from backward"):
            y.sum().backward()
    (x * 3).sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_user_threads_train(device, patched):
    model, x, results = mlp(), torch.rand(3, 4), []

    def loss_of(model, device):
        return model(x.to(device)).logsumexp(1).lgamma().sum()

    threads = [
        threading.Thread(target=lambda: results.append(train(model, loss_of, device)))
        for _ in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(results, [train(model, loss_of, "cpu")] * 3)


def test_compiled_code_runs_eagerly_with_one_warning(device):
    model, x = mlp(), torch.randn(2, 4)
    expected, earlier = model(x), torch.compile(lambda t: t.sin() + 1, backend="aot_eager")
    with warnings.catch_warnings(record=True) as caught, opshim.patch(report=False):
        warnings.simplefilter("always")
        compiled = torch.compile(model.to(device), fullgraph=True)
        for _ in range(2):
            close(compiled(x.to(device)), expected)
            close(earlier(x.to(device)), x.sin() + 1)
    assert len([w for w in caught if "runs eagerly" in str(w.message)]) == (device.type != "opencl")
    graphs = []
    torch.compile(lambda t: t + 1, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert graphs, "compilation must work again after the block"


@pytest.mark.skipif(torch.__version__ < "2.11", reason="older releases run all of it eagerly")
def test_compiled_code_on_the_cpu_is_left_to_torch(device, patched):
    graphs, x = [], torch.randn(3)
    compiled = torch.compile(
        lambda t: t.sin() + torch.ones(3), backend=lambda graph, _: graphs.append(graph) or graph
    )
    close(compiled(x), x.sin() + 1)
    assert len(graphs) == 1


def test_sparse_tensors_stay_on_the_cpu_and_work(device, patched):
    def run(device):
        torch.manual_seed(0)
        model = nn.Embedding(3, 2, sparse=True)
        model.register_buffer("links", torch.eye(3).flip(0).to_sparse())
        model.to(device)
        mixed = torch.sparse.mm(model.links, model(torch.tensor([0, 0, 2], device=device)))
        mixed.square().sum().backward()
        built = torch.sparse_coo_tensor([[0, 2]], [1.0, 2.0], (4,), device=device)
        results = mixed, model.weight.grad.to_dense(), built.to_dense()
        results += (mixed.to_sparse_csr().to_dense(), copy.deepcopy(model).links.to_dense())
        assert {result.device for result in results} == {device}
        assert model.links.is_cpu and model.links.is_sparse
        return [result.cpu() for result in results]

    torch.testing.assert_close(run(device), run(torch.device("cpu")))
    assert any("sparse" in row.reason and row.route == "cpu" for row in patched.report.ops)


def test_a_sparse_embedding_bag_gets_dense_gradients(device, patched):
    model, bags = nn.EmbeddingBag(4, 2, sparse=True), torch.tensor([[0, 1], [1, 3]])

    def gradient(device):
        twin = copy.deepcopy(model).to(device)
        twin(bags.to(device)).square().sum().backward()
        return twin.weight.grad.to_dense()

    close(gradient(device), gradient("cpu"))
    assert any("dense gradients" in note for note in patched.report.notes)


@pytest.mark.filterwarnings("ignore:.*nested tensors.*")
def test_an_encoder_with_a_padding_mask_needs_no_nested_tensors(device, patched):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 3, 4), torch.tensor([[False, False, True], [False] * 3])
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=padding)
        got = model.to(device)(x.to(device), src_key_padding_mask=padding.to(device))
    close(got.cpu()[~padding], expected[~padding])


def test_the_block_leaves_torch_as_it_was(device):
    import torch._dynamo

    owners = [torch, torch.Tensor, nn.Module, torch._utils, torch.serialization]
    owners += [torch.inference_mode, getattr(torch, device.type), torch._dynamo.eval_frame]

    def snapshot():
        named = [{k: v for k, v in vars(o).items() if not k.startswith("__slot")} for o in owners]
        return named, list(torch.serialization._package_registry)

    with opshim.patch(report=False):
        pass  # Imports add attributes.
    before = snapshot()
    with opshim.patch(report=False):
        assert snapshot() != before
    assert snapshot() == before


def test_ctc_loss_takes_its_lengths_on_the_cpu(device, patched):
    scores, targets = torch.randn(5, 2, 4), torch.tensor([[1, 2], [3, 1]])

    def run(where):
        x = scores.clone().to(where).requires_grad_()
        lengths = torch.tensor([5, 4]), torch.tensor([2, 1])
        loss = F.ctc_loss(x.log_softmax(2), targets.to(where), *lengths)
        return loss, *torch.autograd.grad(loss, x)

    for got, expected in zip(run(device), run("cpu"), strict=True):
        close(got, expected)


def test_a_cpu_generator_can_be_pickled(device, patched):
    generator = torch.Generator().manual_seed(3)
    assert torch.equal(pickle.loads(pickle.dumps(generator)).get_state(), generator.get_state())
