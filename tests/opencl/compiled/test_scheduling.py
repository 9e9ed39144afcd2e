"""Random loops over random views, fused and then run on a model of memory that builds nothing."""

import itertools
import random
from dataclasses import replace

import numpy as np
import torch

from opshim.impls.opencl.fusion import scheduling
from opshim.impls.opencl.fusion.steps import Access, Fold, Statement, Step

SEEDS, SIZE = range(1500), 24
SHAPES = [(24,), (4, 6), (6, 4), (2, 3, 4), (2, 12), (3, 2, 2, 2), (12,), (3, 4), (2, 3), (4,), ()]


def addresses(shape, access):
    steps = [np.arange(n) * stride for n, stride in zip(shape, access.strides, strict=True)]
    return access.offset + sum(np.ix_(*steps), np.zeros(shape, dtype=int))


def mix(tag, values):
    """A function that tells apart every statement, and every order of its inputs."""
    found = np.int64(tag)
    for value in values:
        found = (found * 8191 + value + 1) % 1_000_003
    return found


class Machine:
    """Runs a step as a kernel does: all loads see memory as it was, and values pass by place."""

    def __init__(self, blocks):
        self.memory = {block: np.arange(SIZE) + 100 * block for block in range(blocks)}

    def run(self, step):
        self.stores = []
        if not step.before and step.fold is None:
            read, written = step.touched
            total = mix(step.op, [self.memory[block].sum() for block in sorted(read)])
            self.memory |= {block: mix(total, [np.arange(SIZE)]) for block in written}
            return
        self.shape, known = step.shape, {}
        self.statements(step.before, known)
        if (fold := step.fold) is not None:
            x = self.load(fold.inner["x"], known)
            total = np.broadcast_to(x.sum(fold.dims, keepdims=True), step.shape)
            if fold.apply:
                self.store(
                    fold.inner["y"], mix(step.op, [x, total]), known, "y" not in fold.unstored
                )
                self.statements(step.after_apply, known)
            self.store(fold.outer["row"], mix(step.op, [total]), known := {}, True)
            self.statements(step.after_finish, known)
        for access, value in self.stores:
            self.memory[access.block][addresses(step.shape, access)] = value

    def statements(self, statements, known):
        for each in statements:
            inputs = [self.load(a, known) for name, a in each.arguments.items() if name != "out"]
            value = inputs[0] if each.copies else mix(int(each.body), inputs)
            self.store(each.arguments["out"], value, known, each.stored)

    def load(self, access, known):
        return known.get(access.place, self.memory[access.block][addresses(self.shape, access)])

    def store(self, access, value, known, is_stored):
        known[access.place] = value = np.broadcast_to(value, self.shape)
        self.stores += [(access, value)] if is_stored else []


def view(choose, role, block, shape):
    """Dense in some order, and sometimes sliced, stepped or broadcast."""
    order = list(range(len(shape)))
    if choose.random() < 0.3:
        choose.shuffle(order)
    while True:
        strides, step = [0] * len(shape), choose.choice([1] * 7 + [2])
        for d in reversed(order):
            if shape[d] > 1 and (role == "write" or choose.random() > 0.1):
                strides[d], step = step, step * (shape[d] + choose.choice([0] * 5 + [1, shape[d]]))
        room = SIZE - 1 - sum((n - 1) * s for n, s in zip(shape, strides, strict=True))
        if room >= 0:
            offset = choose.choice([0, 0, 0, room, choose.randint(0, room)])
            return Access(role, block, torch.float32, offset, tuple(strides))


def program(seed):
    """Steps, and the number of blocks. The first two blocks are arguments."""
    choose, steps, fresh = random.Random(seed), [], itertools.count(2)
    made = [0, 1]
    for op in range(choose.randint(2, 10)):
        shape = choose.choice(SHAPES[: choose.choice([6, 6, len(SHAPES)])])
        read = [choose.choice(made + made[-1:] * 4) for _ in range(choose.choice([0, 1, 1, 2, 2]))]
        others = [block for block in made if block not in read]
        target = choose.choice(others) if others and choose.random() < 0.15 else next(fresh)
        kind, out = choose.random(), view(choose, "write", target, shape)
        if kind < 0.15:
            touched = frozenset([*read, target]), frozenset([target])
            steps.append(Step(op, ["a launch"], touched=touched))
        elif kind < 0.35 and read and shape:
            dim, row = choose.randrange(len(shape)), next(fresh)
            kept = tuple(1 if d == dim else n for d, n in enumerate(shape))
            inner, apply = {"x": view(choose, "read", read[0], shape)}, choose.choice(["", "y"])
            outer = {"row": view(choose, "write", row, kept)}
            fold = Fold(
                (dim,),
                (),
                inner | {"y": out} if apply else inner,
                outer,
                "",
                apply,
                torch.float32,
                None,
                "",
            )
            steps.append(Step(op, ["a launch"], shape, fold=fold))
            made.append(row)
        else:
            inputs = {f"in{i}": view(choose, "read", block, shape) for i, block in enumerate(read)}
            if inputs and choose.random() < 0.15:
                out = out._replace(block=(target := read[0]))  # in place
                inputs = {n: a for n, a in inputs.items() if a.block != target}
                inputs["own"] = out._replace(role="read")
            body = Statement(
                str(op), {"out": out, **inputs}, torch.float32, "", None, frozenset(["out"])
            )
            body = replace(body, copies=len(inputs) == 1 and choose.random() < 0.4)
            steps.append(Step(op, ["a launch"], shape, (body,)))
        made.append(target)
    return steps, next(fresh), {made[-1], choose.choice(made)}


def test_fused_steps_leave_the_same_values():
    changed = 0
    for seed in SEEDS:
        steps, blocks, results = program(seed)
        fused = scheduling.fuse(steps, {0, 1}, results)
        memories = []
        for each in (steps, fused):
            machine = Machine(blocks)
            for step in each:
                machine.run(step)
            memories.append({block: machine.memory[block].tolist() for block in {0, 1} | results})
        assert memories[0] == memories[1], f"seed {seed}"
        changed += sum(step.launches is None for step in fused)
    assert changed > len(SEEDS) / 5, "these programs must give fusion something to do"
