"""Where a report says that a call came from, and in which op a run stopped."""

import inspect
import io
import sys

import pytest
import torch
from torch import nn

import opshim
from opshim.script.model_file import _import
from tests.support import rows

LIBRARY = "def call(x):\n    return x.nan_to_num()\ndef save_file(x):\n    return x.nan_to_num()"


class Head(nn.Module):
    def forward(self, x):
        return x.nan_to_num(), here()


def here():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno}"


def defined_in(filename):
    names = {}
    exec(compile(LIBRARY, filename, "exec"), names)
    return names


def only_gap(work):
    x = torch.ones(2).to(opshim.emulate("directml"))
    with opshim.patch(report=False) as session:
        result = work(x)
    (row,) = session.report.gaps
    return row, result


def test_a_module_is_paired_with_the_line_of_the_same_call():
    row, (outside, inside) = only_gap(lambda x: ((x.nan_to_num(), here())[1], Head()(x)[1]))
    assert row.places == [["", outside], ["Head", inside]]


@pytest.mark.parametrize(
    "filename", ["/env/site-packages/lib/a.py", "C:\\env\\site-packages\\a.py", "<string>"]
)
def test_the_line_is_the_users_own(filename):
    row, (_, line) = only_gap(lambda x: (defined_in(filename)["call"](x), here()))
    assert row.lines == [line]


def test_saving_and_loading_are_not_forward():
    device, model, file = opshim.emulate("directml"), nn.Linear(2, 2), io.BytesIO()
    with opshim.patch(report=False) as session:
        torch.save(model.to(device).state_dict(), file)
        file.seek(0)
        model.load_state_dict(torch.load(file))
    assert {phase for row in session.report.ops for phase in row.phases} == set()
    assert {work for row in session.report.ops for work in row.io} == {"save", "load"}


@pytest.mark.parametrize(
    ("filename", "phases", "work"),
    [("/env/site-packages/lib/a.py", [], ["save"]), ("/project/a.py", ["forward"], [])],
)
def test_only_a_librarys_function_is_known_by_its_name(filename, phases, work):
    row, _ = only_gap(defined_in(filename)["save_file"])
    assert (row.phases, row.io) == (phases, work)


def test_the_op_that_raised_is_named():
    x, session = torch.ones(2, 3).to(opshim.emulate("directml")), opshim.patch(report=False)
    with pytest.raises(RuntimeError), session:
        (x + x) @ x
    assert session.report.stopped_in == "aten::mm"
    assert rows(session.report, op="aten::add.Tensor")
    with pytest.raises(KeyError), session:
        raise KeyError
    assert session.report.stopped_in == ""


@pytest.mark.parametrize(
    ("source", "helper", "name"),
    [
        ("WIDTH = 3", "", "a_net"),
        ("from .helper import WIDTH", "WIDTH = 3", "a_nets.a_net"),
        ("from a_nets.helper import WIDTH", "WIDTH = 3", "a_nets.a_net"),
        ("from .helper import WIDTH", "from .. import WIDTH", "a_project.a_nets.a_net"),
        ("from a_project import WIDTH", "", "a_project.a_nets.a_net"),
    ],
)
def test_a_model_file_gets_only_the_packages_that_it_uses(
    source, helper, name, tmp_path, monkeypatch
):
    nets = tmp_path / "a_project" / "a_nets"
    nets.mkdir(parents=True)
    root = "WIDTH = 3" if "a_project" in name else "import a_package_that_is_gone"
    files = {"../__init__.py": root, "__init__.py": "", "helper.py": helper, "a_net.py": source}
    for file, text in files.items():
        (nets / file).write_text(text, encoding="utf-8")
    monkeypatch.setattr(sys, "path", list(sys.path))
    try:
        module = _import(nets / "a_net.py")
    finally:
        for loaded in [key for key in sys.modules if key.startswith(("a_net", "a_project"))]:
            del sys.modules[loaded]
    assert (module.__name__, module.WIDTH) == (name, 3)
