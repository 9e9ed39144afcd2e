"""Programs and files of the release a97213b. That release itself wrote everything in SAMPLES."""

import inspect
import json
import pkgutil
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import opshim
from opshim.backends.profile import load_profile
from opshim.conformance.results import Results

SAMPLES = Path(__file__).parents[1] / "unit" / "samples" / "a97213b"


def saved(name):
    return json.loads((SAMPLES / name).read_text(encoding="utf-8"))


INTERFACE = saved("interface.json")


@pytest.mark.parametrize(("name", "parameters"), INTERFACE["names"].items())
def test_a_public_name_keeps_its_parameters(name, parameters):
    found = pkgutil.resolve_name(name)
    if parameters is None:
        return
    now = inspect.signature(found).parameters
    old = [parameter.lstrip("*") for parameter in parameters]
    assert [each for each in now if each in old] == old
    for added in (now[each] for each in now if each not in old):
        assert added.default is not added.empty
        assert added.kind is added.KEYWORD_ONLY or list(now).index(added.name) >= len(old)


def python_m(monkeypatch, command, *arguments):
    module, *words = command.split()
    monkeypatch.setattr(sys, "argv", [module, *words, *map(str, arguments)])
    try:
        # By path, because pytest's import hook cannot serve `run_module`.
        main = Path(pkgutil.resolve_name(module).__file__).with_name("__main__.py")
        runpy.run_path(str(main), run_name="__main__")
    except SystemExit as stop:
        return stop.code or 0
    return 0


@pytest.mark.parametrize(("command", "flags"), INTERFACE["flags"].items())
def test_a_command_keeps_its_flags(command, flags, monkeypatch, capsys):
    assert python_m(monkeypatch, command, "--help") == 0
    assert set(flags) <= set(re.findall(r"--?[a-z][\w-]*", capsys.readouterr().out))


def test_the_table_of_leaves_keeps_its_module():
    assert '__name__ == "__main__"' in inspect.getsource(
        pkgutil.resolve_name("opshim.conformance.leaves")
    )


def test_the_pytest_plugin_keeps_its_options():
    from opshim import pytest_plugin

    parser = pytest.Parser(_ispytest=True)
    pytest_plugin.pytest_addoption(parser)
    options = parser.parse_known_args(["--opshim=emulate:ocl", "--opshim-report=r.json"])
    assert (options.opshim, options.opshim_report) == ("emulate:ocl", "r.json")


def test_a_program(tmp_path):
    device = opshim.emulate("directml", without=["aten::erfinv.out"])
    values = torch.tensor([0.1, 0.5])
    options = {"routes": ("decomposition", "cpu"), "force": {"aten::erfinv.out": "cpu"}}
    with opshim.patch(
        report=tmp_path / "r.json", verify=True, faults=SAMPLES / "report.json", **options
    ) as session:
        torch.testing.assert_close(values.to(device).erfinv().cpu(), values.erfinv())
    assert isinstance(session, opshim.Session)
    report = opshim.Report.load(tmp_path / "r.json")
    (gap,) = (row for row in report.ops if row.op == "aten::erfinv.out")
    assert (gap.status, gap.route, gap.calls) == ("missing", "cpu", 1)
    assert report.backend["name"] == "directml"
    with pytest.raises(opshim.UnsupportedOpError), opshim.patch(report=False, routes=()):
        values.to(device).erfinv()
    audited = opshim.audit(nn.Linear(2, 1), values, device, loss=torch.sum, steps=1)
    assert audited.error is None
    assert audited.ops
    assert opshim.device("cpu") == torch.device("cpu")


def test_its_files_open_whole(tmp_path):
    report = opshim.Report.load(SAMPLES / "report.json").to_dict()
    assert saved("report.json").items() <= report.items()
    profile = load_profile(SAMPLES / "profile.json").to_dict()
    assert saved("profile.json").items() <= profile.items()
    Results.load(SAMPLES / "conformance.json").save(tmp_path / "again.json")
    again, old = json.loads((tmp_path / "again.json").read_bytes()), saved("conformance.json")
    assert old["plan"].items() <= again["plan"].items()
    for before, after in zip(old["outcomes"], again["outcomes"], strict=True):
        assert before.items() <= after.items()


@pytest.mark.parametrize(
    ("command", "files"),
    [("report", ["report"]), ("conformance", ["profile"]), ("diff", ["profile", "profile"])],
)
def test_its_files_serve_the_commands(command, files, monkeypatch, capsys):
    paths = [SAMPLES / f"{name}.json" for name in files]
    assert python_m(monkeypatch, f"opshim {command}", *paths) == 0
    assert re.search("ocl|webgpu", capsys.readouterr().out)
