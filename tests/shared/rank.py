"""One rank of two_ranks.py, written for CUDA: each collective against the CPU's result."""

import runpy
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint


def collectives(device):
    rank = dist.get_rank()

    def mine(size=4):
        return (torch.arange(float(size)) + 10 * rank).to(device)

    def blanks(count=2):
        return [torch.zeros(4).to(device) for _ in range(count)]

    made = {name: mine() for name in ("sum", "max", "async", "broadcast", "reduce", "strided")}
    dist.all_reduce(made["sum"])
    dist.all_reduce(made["max"], dist.ReduceOp.MAX)
    future = dist.all_reduce(made["async"], async_op=True).get_future()
    assert future.wait()[0].device == made["async"].device
    dist.broadcast(made["broadcast"], 1)
    dist.reduce(made["reduce"], 0)
    dist.all_reduce(made["strided"].view(2, 2).t())
    dist.all_gather(made.setdefault("all_gather", blanks()), mine())
    dist.all_gather_into_tensor(made.setdefault("into", mine(8)), mine())
    dist.gather(mine(), made.setdefault("gather", blanks()) if rank == 0 else None)
    dist.scatter(
        made.setdefault("scatter", mine()), [mine() + 1, mine() + 2] if rank == 0 else None
    )
    dist.reduce_scatter_tensor(made.setdefault("reduce_scatter", mine(2)), mine())
    dist.all_to_all_single(made.setdefault("all_to_all", mine()), mine())
    swapped, anonymous = made["received"] = blanks()
    for work in [dist.irecv(swapped, 1 - rank), dist.isend(mine(), 1 - rank)]:
        work.wait()
    if rank == 0:
        assert dist.recv(anonymous) == 1
    else:
        dist.send(mine(), 0)
    return {name: [part.tolist() for part in value] for name, value in made.items()}


class Branches(nn.Module):
    """Each rank takes its own branch, and none takes the last."""

    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh())
        self.branches = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))

    def forward(self, x):
        return self.branches[dist.get_rank()](self.trunk(x))


class Checkpointed(Branches):
    def forward(self, x):
        return checkpoint(self.branches[0], self.trunk(x), use_reentrant=True)


def gradients(device, kind, **options):
    torch.manual_seed(dist.get_rank())
    model = kind().to(device)
    replica = nn.parallel.DistributedDataParallel(model, **options)
    for step in range(3):
        with replica.no_sync() if step == 1 else nullcontext():
            replica(torch.randn(4, 3).to(device)).sum().backward()
    return {name: p.grad.cpu() for name, p in model.named_parameters() if p.grad is not None}


example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "data_parallel.py"))
leave, dist.destroy_process_group = dist.destroy_process_group, lambda: None
example["main"]()
assert collectives("cuda") == collectives("cpu")
for kind, option in (Branches, "find_unused_parameters"), (Checkpointed, "static_graph"):
    actual, expected = (gradients(device, kind, **{option: True}) for device in ("cuda", "cpu"))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
leave()
sys.stdout.write(f"rank finished on {torch.ones(1).cuda().device.type}\n")
