"""DistributedDataParallel, as it is written for CUDA and NCCL.

torchrun --nproc-per-node 2 -m opshim run --emulate ocl -o report.json examples/data_parallel.py
opshim report report.rank0.json report.rank1.json
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn


def make_problem() -> tuple[nn.Module, Tensor, Tensor]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Softplus(), nn.LayerNorm(16), nn.Linear(16, 3))
    inputs = torch.randn(48, 8)
    return model, inputs, inputs[:, :3].argmax(1)


def train(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(10):
        loss = nn.functional.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.detach()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--save", metavar="FILE", help="where rank 0 saves the weights")
    args = parser.parse_args()

    card = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(card)
    dist.init_process_group("nccl")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    model, inputs, labels = make_problem()
    replica = nn.parallel.DistributedDataParallel(model.cuda(card), device_ids=[card])
    loss = train(replica, inputs[rank::ranks].cuda(card), labels[rank::ranks].cuda(card))
    dist.all_reduce(loss)
    if rank == 0:
        print(f"loss {loss.item() / ranks:.4f} on {ranks} ranks")
        if args.save:
            torch.save({name: value.cpu() for name, value in model.state_dict().items()}, args.save)
    dist.barrier(device_ids=[card])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
