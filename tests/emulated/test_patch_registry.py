"""opshim's changes to torch are listed, come off in any order, and leave nothing behind."""

import copy
import importlib
import itertools
import logging
import pickle
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor, nn

import opshim
from opshim._base import patches
from opshim.script.steering import steer
from tests.support import run_python

LIBRARY = """
from functools import partial
from torch import Generator, Tensor, empty, load, zeros_like

class Layer:
    make = empty
    static = staticmethod(empty)

def make(size, factory=empty, *, like=zeros_like):
    return factory(size)

def closure(held=empty):
    return lambda: held

get, layer = closure(), Layer()
layer.own = empty
TABLE = {empty: "empty", load: "load", Tensor.new: "new"}
NESTED = ([empty], (zeros_like, 1), {load}, frozenset({Generator}))
"""

ROUND_TRIP = """
import os, sys, types
from contextlib import ExitStack
import torch, opshim
from opshim._torch.dispatcher import registered
from opshim._base import patches
from opshim.script.steering import steer

def namespaces():
    owners = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] == "torch"]
    owners += [v for m in owners for v in vars(m).values() if type(v) is not types.ModuleType
               and issubclass(type(v), type)]
    return {id(owner): (owner, dict(vars(owner))) for owner in owners}

def rest():
    return (list(sys.meta_path), dict(os.environ), list(torch.serialization._package_registry),
            patches.active(), registered("PrivateUse1"))

def block():
    with opshim.patch(report=False), ExitStack() as stack:
        steer(stack, device)
        import torch_directml, pytorch_ocl
        torch.optim.SGD([torch.ones(1, requires_grad=True)])  # This imports torch._dynamo.
        torch.compile(lambda x: x + 1)(torch.ones(1).cuda())
        return {id(p.value): p.value for p in patches.active() if p.original is not None
                and p.stack is not patches.PERMANENT and p.source != "opshim._torch.ops"}

device = opshim.emulate("directml")
wrappers = block()
held = [(owner, name) for owner, names in namespaces().values() for name, value in names.items()
        if id(value) in wrappers and callable(value)]
assert not held, held
graphs = []
def copied(x):
    return torch.empty_like(x).copy_(x) + torch.zeros(2)
def keep(graph, inputs):
    graphs.append(graph)
    return graph
assert torch.compile(copied, backend=keep, fullgraph=True)(torch.ones(2)).tolist() == [1, 1]
assert graphs

before, others = namespaces(), rest()
block()
assert rest() == others
changed = [(owner, name) for owner, names in before.values() for name in {*names, *vars(owner)}
           if names.get(name, 0) is not vars(owner).get(name, 1)
           and type(names.get(name)) is not int  # Torch counts its hooks and compilations.
           and (callable(names.get(name)) or isinstance(owner, type))]
assert not changed, changed
"""


def tagged(stack, owner, tag):
    patches.around(stack, owner, "f")(lambda original: original() + tag)


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_patches_come_off_in_any_order(order):
    owner = SimpleNamespace(f=lambda: "", value="")
    before, stacks = dict(vars(owner)), {tag: ExitStack() for tag in "abc"}
    for tag, stack in stacks.items():
        tagged(stack, owner, tag)
        patches.replace(stack, owner, "value", tag)
        patches.replace(stack, owner, "new", tag)
    for tag in order:
        stacks.pop(tag).close()
        assert owner.f() == "".join(stacks)
        assert owner.value == max(stacks, default="")
    assert vars(owner) == before


def test_anothers_wrappers_stay_and_ours_passes_calls_on():
    owner = SimpleNamespace(f=lambda: "earlier ")
    with ExitStack() as stack:
        tagged(stack, owner, "ours ")
        ours = owner.f
        owner.f = itertools.starmap(ours, itertools.repeat(())).__next__  # Out of reach, in C.
        theirs = owner.f
        assert owner.f() == "earlier ours "
    assert owner.f is theirs
    assert owner.f() == "earlier "


def test_a_property_under_anothers_passes_calls_on():
    class Owner:
        value = property(lambda self: "original")

    with ExitStack() as stack:
        patches.replace(stack, Owner, "value", property(lambda self: "ours"))
        ours = Owner.value
        Owner.value = property(lambda self: ours.__get__(self) + "!")
        assert Owner().value == "ours!"
    assert Owner().value == "original!"


def test_a_wrapper_added_inside_the_block_outlives_it(device, monkeypatch):
    calls = []
    monkeypatch.setattr(nn.Module, "_apply", nn.Module._apply)
    with opshim.patch(report=False):
        inner = nn.Module._apply
        nn.Module._apply = lambda *args, **kwargs: (calls.append(1), inner(*args, **kwargs))[1]
    assert nn.Linear(1, 1).double().weight.dtype is torch.float64
    assert calls == [1]


def test_a_library_imported_inside_the_block_keeps_no_wrapper(device, tmp_path, monkeypatch):
    (tmp_path / "imported_inside.py").write_text(LIBRARY, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    original = torch.empty
    with opshim.patch(report=False), ExitStack() as stack:
        steer(stack, device)
        library = importlib.import_module("imported_inside")
        assert library.empty is not original
        assert library.layer.make(2).shape == (2,)
        assert library.TABLE[original] == "empty"
        assert pickle.loads(pickle.dumps(torch.empty)) is copy.deepcopy(torch.empty) is torch.empty
    del sys.modules["imported_inside"]
    layer, nested = library.layer, library.NESTED
    found = [library.empty, layer.make, layer.static, layer.own, library.get(), nested[0][0]]
    assert all(each is original for each in (*found, library.make.__defaults__[0]))
    assert library.make.__kwdefaults__["like"] is nested[1][0] is torch.zeros_like
    assert set(map(id, library.TABLE)) == {id(original), id(torch.load), id(Tensor.new)}
    assert nested[2:] == ({torch.load}, {torch.Generator})
    assert library.Generator is torch.Generator


def test_patches_are_listed_and_logged(device, caplog):
    before = patches.active()
    with caplog.at_level(logging.DEBUG, "opshim._base.patches"), opshim.patch(report=False):
        listed = {(patch.source, patch.name) for patch in patches.active()}
    assert ("opshim._torch.identity", "torch.Tensor.data") in listed
    assert ("opshim.session.interception", "dispatcher kernels on PrivateUse1") in listed
    assert "patched torch.Generator" in caplog.text and "restored torch.Generator" in caplog.text
    assert patches.active() == before


@pytest.mark.slow
def test_leaving_the_block_and_the_redirect_restores_torch_whole():
    done = run_python(ROUND_TRIP)
    assert done.returncode == 0, done.stderr
