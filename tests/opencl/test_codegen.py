"""What fusion needs of the loop generator, and the conventions that the C files must keep."""

import re
from pathlib import Path

import torch

from opshim.impls import opencl
from opshim.impls.opencl.codegen.elementwise import functions_for
from opshim.impls.opencl.codegen.folds import fold, sums
from opshim.impls.opencl.codegen.loops import each
from opshim.impls.opencl.codegen.operands import write
from opshim.impls.opencl.codegen.statements import Temporary
from opshim.impls.opencl.kernels import table
from opshim.impls.opencl.kernels.formulas import FORMULAS
from opshim.impls.opencl.runtime.api import empty
from tests.opencl.parity import as_on_a_gpu, check, normal

FLOAT = torch.float32


def test_a_chain_with_two_outputs(device):
    def chain(x, y):
        if x.is_cpu:
            return (x * y).sigmoid(), x * y > 0
        gate, positive = empty(x.shape, FLOAT), empty(x.shape, torch.bool)
        each(
            x.shape,
            "gate = sigmoid(product); positive = product > 0;",
            helpers=functions_for("sigmoid"),
            general=True,
            gate=write(gate),
            positive=write(positive),
            x=x,
            y=y,
            product=Temporary("x * y", FLOAT),
        )
        return gate, positive

    for shapes in ([(3, 5), (5,)], [(16387,), (1,)], [(33, 2, 256), (33, 1, 1)]):
        check(device, chain, *(normal(*shape) for shape in shapes), grad=False)


def test_a_chain_feeds_a_reduction_and_uses_its_result(device):
    def chain(x, y):
        if x.is_cpu:
            gate = (x * y).sigmoid()
            return gate / gate.sum(1, keepdim=True), gate.sum(1, keepdim=True)
        out, totals = empty(x.shape, FLOAT), empty((len(x), 1), FLOAT)
        temporaries = {"product": "x * y", "gate": "sigmoid(product)", "share": "gate / total"}
        fold(
            x.shape,
            [1],
            sums(total="gate"),
            inner={"x": x, "y": y, "out": write(out)}
            | {name: Temporary(text, FLOAT) for name, text in temporaries.items()},
            outer={"totals": write(totals)},
            apply="out = share;",
            finish="totals = total;",
            compute=FLOAT,
            helpers=functions_for("sigmoid"),
        )
        return out, totals

    check(device, chain, normal(9, 200), normal(200), grad=False)
    with as_on_a_gpu():
        check(device, chain, normal(9, 200), normal(200), grad=False)


def test_every_kernel_seeks_each_of_its_tensors():
    """Without it, a view that starts inside its buffer would be read from the buffer's start."""
    for path in Path(opencl.__file__).parent.rglob("*.cl"):
        for kernel in path.read_text(encoding="utf-8").split("__kernel")[1:]:
            tensors = re.findall(r"\b(?:IN|OUT)(?:_RESTRICT)?\(\w+, (\w+)\)", kernel)
            sought = re.findall(r"SEEK\((\w+)\)|(\w+)_at_", kernel)  # or adds the offset itself
            assert sorted(map("".join, sought)) == sorted(tensors), path.name


def test_no_pointwise_literal_is_a_double():
    table()
    texts = [functions_for("special_"), *(str(formula.floats) for formula in FORMULAS.values())]
    for text in texts:
        assert not re.findall(r"(?<!LIT\()(?<![\w.])\d+\.\d+(?![\w.])", re.sub("//.*", "", text))
