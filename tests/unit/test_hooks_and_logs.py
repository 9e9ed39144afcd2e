"""Noticing an import, and going on after an error."""

import importlib.util
import logging
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from opshim._base.logs import ignoring
from opshim._torch.imports import on_import


def test_an_editable_install_is_noticed(tmp_path, monkeypatch):
    """Its finder stands behind Python's own."""
    path = tmp_path / "edited.py"
    path.write_text("VALUE = 1", encoding="utf-8")

    def find_spec(name, *args):
        return importlib.util.spec_from_file_location(name, path) if name == "edited" else None

    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, SimpleNamespace(find_spec=find_spec)])
    seen = []
    with ExitStack() as stack:
        on_import(stack, ["edited"], lambda module: seen.append(module.VALUE))
        importlib.import_module("edited")
        del sys.modules["edited"]
    assert seen == [1]


def test_an_ignored_error_is_logged_where_it_was_ignored(caplog):
    with caplog.at_level(logging.DEBUG), ignoring(OSError):
        raise OSError("full")
    assert [(r.name, r.exc_info[0]) for r in caplog.records] == [(__name__, OSError)]
    with pytest.raises(KeyError), ignoring(OSError):
        raise KeyError
