"""The fuzzer's programs, compiled. `--modes compiled` runs more of them."""

import pytest

import opshim
from tests.shared.fuzzing import programs
from tests.shared.fuzzing.generation import generate


# Saving and loading are graph breaks, and Dynamo says so.
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(4))
def test_compiled_programs_give_the_results_of_the_cpu(device, seed):
    program = generate(seed)
    expected, calls = programs.expect(program), (0, 0)
    with opshim.patch(report=False):
        seen = programs.observe(programs.define(program.source, compiled=True), device, calls)
    short = programs.Program(seed, program.statements, calls)
    assert programs.difference(short, seen, expected, {}) is None, program.source
