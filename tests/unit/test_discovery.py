"""Asking another process whether DirectML has an adapter."""

import pytest

import opshim
from opshim.backends import directml


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(source):
        (tmp_path / "torch_directml.py").write_text(source, encoding="utf-8")
        monkeypatch.syspath_prepend(tmp_path)

    monkeypatch.setattr("opshim.devices.discovery.slot_is_taken", lambda: False)
    monkeypatch.setattr("opshim.backends.live.present", list)
    directml.adapter_problem.cache_clear()
    yield write
    directml.adapter_problem.cache_clear()


@pytest.mark.parametrize("name", ["directml", None])
def test_a_start_that_hangs_is_an_error_and_not_the_cpu(install, monkeypatch, name):
    install("import time; time.sleep(600)")
    monkeypatch.setattr(directml, "_SECONDS", 0.5)
    with pytest.raises(opshim.DeviceError, match=r"did not start in 0\.5 s"):
        opshim.device(name)
    install("is_available = lambda: True")
    monkeypatch.setattr(directml, "_SECONDS", 60)
    assert directml.has_adapter()


def test_no_adapter_is_a_clear_error(install):
    install("is_available = lambda: False")
    with pytest.raises(opshim.DeviceError, match=r"no usable DirectX 12 adapter \(none is listed"):
        opshim.device("directml")
