"""Two ranks under torchrun, on loopback."""

import json
import socket
import sys

import pytest
import torch

from examples.data_parallel import make_problem, train
from opshim.cli import main
from opshim.distributed import path_for_rank
from tests.support import ROOT, require, run_python


@pytest.mark.parametrize(
    "device, flags, package",
    [
        ("emulated", ["--emulate", "directml"], "torch"),
        ("vulkan", ["--backend", "vulkan", "--no-trace"], "torchvulkan"),
        ("opencl", ["--backend", "opencl", "--no-trace"], "pyopencl"),
    ],
    ids=["emulated", "vulkan", "opencl"],
)
def test_two_ranks_reach_the_weights_of_one_process(
    tmp_path, monkeypatch, capsys, device, flags, package
):
    require(package)
    if sys.platform == "linux":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", str(port)]
    script = [ROOT / "tests" / "cli" / "ranks.py", "--save", "weights.pt"]
    done = run_python(
        *torchrun, "-m", "opshim", "run", *flags, "-o", "r.json", *script, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(f"rank finished on {device}") == 2

    model, inputs, labels = make_problem()
    train(model, inputs, labels)
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), model.state_dict())

    def reductions(text):
        (row,) = (row for row in json.loads(text)["ops"] if row["op"] == "c10d::allreduce_")
        assert (row["status"], row["route"]) == ("missing", "cpu") and "backward" in row["phases"]
        return row["bytes_copied"]

    paths = [tmp_path / f"r.rank{rank}.json" for rank in (0, 1)]
    each = [reductions(path.read_text(encoding="utf-8")) for path in paths]
    assert min(each) >= 10 * 2 * sum(p.nbytes for p in model.parameters())
    assert main(["report", *map(str, paths), "--format", "json"]) == 0
    assert reductions(capsys.readouterr().out) == sum(each)


@pytest.mark.parametrize(
    "rank, ranks, name", [("1", "2", "r.rank1.md"), ("0", "1", "r.md"), ("../x", "2", "r.md")]
)
def test_each_of_several_ranks_has_its_own_path(monkeypatch, rank, ranks, name):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", ranks)
    assert path_for_rank("r.md") == name
