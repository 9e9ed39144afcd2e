"""Runs the programs that arrive on standard input, in one mode, and answers with what it saw."""

import contextlib
import json
import sys
from collections import Counter

import torch

import opshim
from tests.shared.fuzzing import programs


def _round_trips(session):
    trips = Counter()
    for row in session.report.ops if session else ():
        # A native kernel's own fallback happens unpatched too.
        if row.route == "cpu" and row.status != "native":
            trips[f"{row.op} ({row.status})"] += row.calls
    return trips


def main(mode, how, name):
    if mode == "run":
        device = torch.device("cuda")  # As a script would have it.
        assert torch.ones(1, device=device).device.type != "cpu"
    else:
        device = opshim.emulate(name) if how == "--emulate" else opshim.device(name)
    patched = mode in ("traced", "untraced", "compiled")
    block = opshim.patch(trace=mode != "untraced", report=False) if patched else None
    with block or contextlib.nullcontext() as session:
        print(json.dumps({"ready": True}), flush=True)
        before = Counter()
        for line in sys.stdin:
            source, calls = json.loads(line)
            seen = programs.observe(programs.define(source, mode == "compiled"), device, calls)
            after = _round_trips(session)
            print(json.dumps({"seen": seen, "round_trips": list(after - before)}), flush=True)
            before = after


if __name__ == "__main__":
    main(*sys.argv[1:])
