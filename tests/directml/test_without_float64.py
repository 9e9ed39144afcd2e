"""Many GPUs have no float64. The adapter of `tools/directml` lacks it with DIRECTML_FLOAT64=0."""

import os
from pathlib import Path

import torch_directml

from tests.support import ROOT, run_python

SLICE = [
    "test_without_float64.py::test_the_adapter_obeys_the_switch",
    "test_cases.py",
    "test_dtypes.py::test_float64_is_exact_and_lives_on_an_adapter_that_has_it",
    "test_dtypes.py::test_full_has_the_cpus_dtype",
    "test_dtypes.py::test_subtracting_from_a_number_needs_no_float64",
    "test_field_cases.py",
    "test_training_loop.py::test_printing",
    "test_training_loop.py::test_grad_scaler_steps_and_skips_an_overflow",
    "test_training_loop.py::test_training_resumes_from_a_checkpoint",
    "test_models.py::test_a_workload_has_the_gradients_of_the_cpu[policy]",
    "test_models.py::test_a_text_or_vision_model_has_the_gradients_of_the_cpu[T5]",
    "test_models.py::test_generate_gives_the_tokens_of_the_cpu[GPT-2-1]",
]


def test_the_adapter_obeys_the_switch():
    assert torch_directml.has_float64_support(0) == (os.environ.get("DIRECTML_FLOAT64") != "0")


def test_a_slice_of_this_suite_passes():
    tests = [str(Path(__file__).parent / name) for name in SLICE]
    options = ["-q", "--tb=line", "-p", "no:cacheprovider"]
    done = run_python("-m", "pytest", *options, *tests, env={"DIRECTML_FLOAT64": "0"}, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
