"""A backend's own package ships its spec, profile and messages through an entry point."""

import json
import os
import subprocess
import sys

import pytest

from opshim.backends import registry

SPEC = """
from opshim.backends import BackendSpec

class Spec(BackendSpec):
    module = "torch_toy"
    distribution = "torch-toy"
    aliases = ("ty",)
    def problem(self):
        return "the toy has no battery"
"""
FILES = {
    "torch_toy.py": "raise SystemExit('finding the spec must not load the backend')",
    "toy_opshim/__init__.py": SPEC,
    "toy_opshim/profiles/toy.json": json.dumps(
        {"format": 1, "name": "toy", "version": "3.1", "kernels": ["aten::erfinv.out"]}
    ),
    "toy_opshim/profiles/torn.json": '{"format": 1, "kern',
    "toy_opshim/messages.json": json.dumps(
        {"symptoms": [{"words": "the spring has run down", "fix": "Wind it."}]}
    ),
    "torch_toy-3.1.dist-info/METADATA": "Metadata-Version: 2.1\nName: torch-toy\nVersion: 3.1\n",
    "torch_toy-3.1.dist-info/entry_points.txt": (
        "[opshim.backends]\nabsent = no_such_module:Spec\nodd = json:loads\ntoy = toy_opshim:Spec\n"
    ),
}
PROGRAM = """
import io, json, opshim
from opshim.backends.profile import shipped_profiles
from opshim.tools.explain import explain

log = b"Could not run 'aten::erfinv.out' with arguments from the 'toy' backend. "
found = explain(io.BytesIO(log + b"The spring has run down")).to_dict()
try:
    opshim.device("ty")
except opshim.DeviceError as error:
    print(json.dumps({**found, "profiles": shipped_profiles(), "refusal": str(error)}))
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    for name, text in FILES.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(text, encoding="utf-8")
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *sys.path])},
        capture_output=True,
        encoding="utf-8",
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def test_its_spec_profile_and_messages_are_used(run):
    found, _ = run
    assert found["refusal"] == "the toy has no battery"
    assert {"toy", "directml"} <= set(found["profiles"])
    (gap,), (symptom,) = found["ops"], found["symptoms"]
    assert (gap["backend"], gap["newest"], gap["fixed_in_newest"]) == ("toy", "3.1", True)
    assert (symptom["backend"], symptom["fix"]) == ("toy", "Wind it.")


def test_what_is_broken_is_named_and_left_out(run):
    found, warned = run
    assert "the backend 'absent' (entry point no_such_module:Spec): ModuleNotFoundError" in warned
    assert "the backend 'odd' (entry point json:loads): TypeError: it must be a subclass" in warned
    assert "torn.json is not valid JSON" in warned
    assert "torn" not in found["profiles"]


def test_the_shipped_backends_keep_their_order():
    names = [spec.name for spec in registry.packages().values()]
    assert names[:4] == ["directml", "vulkan", "ocl", "webgpu"]
    assert registry.built_in() == ["cuda", "xpu", "mps"]
