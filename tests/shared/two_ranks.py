"""Two ranks under torchrun, on loopback, against one process."""

import socket
import sys

import torch

from examples.data_parallel import make_problem, train
from opshim.report import Report
from tests.support import ROOT, rows, run_python


def reduced_bytes(report):
    (row,) = rows(report, op="c10d::allreduce_")
    assert (row.status, row.route) == ("missing", "cpu") and "backward" in row.phases
    return row.bytes_copied


def check_two_ranks(folder, device_type, flags, opshim=("-m", "opshim")):
    """Run rank.py twice over, and return the paths of the reports."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", port]
    script = [ROOT / "tests" / "shared" / "rank.py", "--save", "weights.pt"]
    env = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    command = [*torchrun, *opshim, "run", *flags, "-o", "r.json", *script]
    done = run_python(*command, cwd=folder, env=env)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(f"rank finished on {device_type}") == 2

    model, inputs, labels = make_problem()
    train(model, inputs, labels)
    weights = torch.load(folder / "weights.pt", weights_only=True)
    torch.testing.assert_close(weights, model.state_dict())

    paths = [folder / f"r.rank{rank}.json" for rank in (0, 1)]
    there_and_back = 2 * sum(parameter.nbytes for parameter in model.parameters())
    assert all(reduced_bytes(Report.load(path)) >= 10 * there_and_back for path in paths)
    return paths
