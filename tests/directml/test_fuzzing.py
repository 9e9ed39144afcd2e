import pytest

from tests.shared.fuzzing.processes import Worker
from tests.shared.fuzzing.quick import *  # noqa: F403


@pytest.fixture
def run_worker():
    return Worker("run", "--backend", "directml")
