import tempfile

import pytest

from tests import suites
from tests.support import require, unavailable


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    if config.option.help or config.option.version:
        return None
    wanted = suites.split(config.args, config.invocation_params.dir)
    if len(wanted) < 2:
        return None
    return suites.run(wanted, [a for a in config.invocation_params.args if a not in config.args])


def pytest_configure(config):
    """Neither the tests nor the processes that they start may use the user's cache folder."""
    folder = tempfile.TemporaryDirectory(prefix="opshim-cache-", ignore_cleanup_errors=True)
    environment = pytest.MonkeyPatch()
    environment.setenv("OPSHIM_CACHE_DIR", folder.name)
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(environment.undo)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        slow = [item for item in items if item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


@pytest.fixture(scope="session")
def opencl_runtime():
    """For tests outside the `opencl` suite that need a driver."""
    cl = require("pyopencl")
    try:
        cl.get_platforms()
    except cl.Error as error:
        unavailable(f"no OpenCL runtime was found: {error}")


@pytest.fixture(autouse=True)
def _seeded():
    import torch

    torch.default_generator.manual_seed(0)
