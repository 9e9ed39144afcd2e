"""The fine-tuning example, which downloads the pretrained distilgpt2."""

import re

import pytest

from tests.support import ROOT, require, run_python

EXAMPLE = ROOT / "examples" / "finetune_distilgpt2.py"


def test_it_learns_as_on_the_cpu():
    require("transformers")
    runs = [run_python(EXAMPLE, *flags) for flags in ([], ["--backend", "cpu"])]
    assert [done.returncode for done in runs] == [0, 0], runs[0].stderr
    emulated, cpu = ([float(x) for x in re.findall(r"loss (\S+)", done.stdout)] for done in runs)
    assert emulated == pytest.approx(cpu, abs=2e-3) and emulated[-1] < emulated[0] / 2
    assert runs[0].stdout.splitlines()[-1] == runs[1].stdout.splitlines()[-1]


def test_its_audit_fits_80_columns():
    require("transformers")
    done = run_python("-m", "opshim", "audit", EXAMPLE, "--emulate", "directml")
    assert done.returncode == 0, done.stderr
    assert "Runs with opshim" in done.stdout and max(map(len, done.stdout.splitlines())) <= 80
