"""Estimates a built-in backend's kernel table from the op declarations that ship with torch."""

from __future__ import annotations

import importlib.resources
from typing import Any

from opshim.errors import InputError

# MPS has convolutions under names of its own. An emulated device reaches these instead.
_STAND_INS = {
    "aten::_mps_convolution": "aten::convolution_overrideable",
    "aten::mps_convolution_backward": "aten::convolution_backward_overrideable",
}


def declared_kernels(key: str) -> frozenset[str]:
    """The ops for which native_functions.yaml declares a kernel on the dispatch key `key`."""
    try:
        import yaml
    except ImportError:
        raise InputError("an estimate needs PyYAML: pip install pyyaml") from None
    source = importlib.resources.files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    entries = yaml.load(source.read_text(encoding="utf-8"), loader)
    kernels = {_name(entry) for entry in entries if key in _keys(entry)}
    # A structured kernel is generated for the functional and in-place forms too.
    kernels |= {
        _name(entry) for entry in entries if f"aten::{entry.get('structured_delegate')}" in kernels
    }
    return frozenset(kernels | {_STAND_INS[name] for name in kernels & _STAND_INS.keys()})


def _name(entry: dict[str, Any]) -> str:
    return "aten::" + entry["func"].partition("(")[0]


def _keys(entry: dict[str, Any]) -> list[str]:
    return [key.strip() for keys in entry.get("dispatch", ()) for key in keys.split(",")]
