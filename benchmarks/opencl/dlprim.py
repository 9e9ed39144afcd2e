"""Times a training step on pytorch_dlprim's `ocl` device, without opshim and under patch()."""

import argparse
import sys

import torch

import opshim
from benchmarks import workloads
from benchmarks.opencl.timing import timed

_STEPS = 3


def _run(name: str, device: torch.device, small: bool) -> tuple[float, torch.Tensor]:
    step = workloads.make_step(name, device, small)
    losses = torch.stack([step().cpu() for _ in range(_STEPS)])
    return min(timed(step, device).seconds for _ in range(_STEPS)), losses


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.opencl.dlprim", description=__doc__)
    parser.add_argument("workload", nargs="?", default="gpt", choices=workloads.NAMES)
    parser.add_argument("--device", default="ocl:0")
    parser.add_argument("--small", action="store_true")
    options = parser.parse_args()
    device = opshim.device(options.device)
    with opshim.patch(trace=False):
        patched, losses = _run(options.workload, device, options.small)
    print(f"under patch(): {patched * 1e3:,.0f} ms", flush=True)
    on_cpu = workloads.make_step(options.workload, "cpu", options.small)
    torch.testing.assert_close(losses, torch.stack([on_cpu() for _ in losses]), rtol=2e-3, atol=0)
    alone, _ = _run(options.workload, device, options.small)
    print(f"without opshim: {alone * 1e3:,.0f} ms, {alone / patched:.1f} times as long")
    return 0


if __name__ == "__main__":
    sys.exit(main())
