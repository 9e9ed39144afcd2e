"""`pytest --opshim=directml`: a project's tests under `patch()`, with one report at the end.

pytest loads this module wherever opshim is installed, so without the option it imports nothing
more and changes nothing.
"""

from __future__ import annotations

from contextlib import ExitStack
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

import opshim

if TYPE_CHECKING:
    import torch

_NAME = "opshim-session"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("opshim", "missing and faulty PyTorch kernels")
    group.addoption(
        "--opshim",
        metavar="BACKEND",
        help="run the tests under opshim.patch(), with a `device` fixture: a backend's name "
        "(emulated if it is not installed), emulate:PROFILE, or auto",
    )
    group.addoption(
        "--opshim-report", metavar="FILE", help="also save the report: .json, .md, .html or .txt"
    )
    group.addoption(
        "--opshim-verify",
        choices=("once", "always"),
        help="compare the device's results with the CPU's: as verify='once', or as verify=True",
    )


def pytest_configure(config: pytest.Config) -> None:
    choice, path = config.getoption("opshim"), config.getoption("opshim_report")
    if choice is None:
        if path is not None:
            raise pytest.UsageError("--opshim-report needs --opshim=BACKEND")
        if config.getoption("opshim_verify") is not None:
            raise pytest.UsageError("--opshim-verify needs --opshim=BACKEND")
        return
    try:
        config.pluginmanager.register(_Patched(config, choice, path), _NAME)
    except opshim.OpshimError as error:
        raise pytest.UsageError(f"--opshim={choice}: {error}") from None
    # In a module of its own: here, pytest would offer so common a name to every project.
    fixtures = ModuleType("opshim_fixtures")
    vars(fixtures)["device"] = pytest.fixture(scope="session", name="device")(_device)
    config.pluginmanager.register(fixtures)


@pytest.fixture(scope="session")
def opshim_device(request: pytest.FixtureRequest) -> torch.device:
    """The device that --opshim chose. Without that option, the CPU."""
    plugin = request.config.pluginmanager.get_plugin(_NAME)
    return opshim.device("cpu") if plugin is None else plugin.chosen


def _device(opshim_device: torch.device) -> torch.device:
    """The device that --opshim chose."""
    return opshim_device


def _open(choice: str) -> torch.device:
    from opshim.backends import live, registry
    from opshim.backends.profile import shipped_profiles

    if choice.startswith("emulate:"):
        return opshim.emulate(choice.removeprefix("emulate:"))
    if choice == "auto":
        return opshim.device()
    # An installed backend that will not start is an error: emulating it would hide that.
    if (module := registry.spec_of(choice).module) in registry.packages():
        is_here = find_spec(module) is not None
    elif choice in shipped_profiles():
        is_here = choice in registry.built_in() and live.is_available(choice)
    else:
        is_here = not choice.lower().endswith(".json")
    return opshim.device(choice) if is_here else opshim.emulate(choice)


class _Patched:
    """The hooks that exist only under --opshim."""

    def __init__(self, config: pytest.Config, choice: str, path: str | None) -> None:
        from opshim._base.files import check_writable
        from opshim.report import format_for

        self._config = config
        self._path = None if path is None else config.invocation_params.dir / path
        if self._path is not None:
            format_for(self._path)
            check_writable(self._path)
        self.chosen = _open(choice)
        self._stack = ExitStack()
        config.add_cleanup(self._stack.close)
        self._of_workers: list[opshim.Report] = []
        self._report: opshim.Report | None = None

    def pytest_sessionstart(self) -> None:
        choice = self._config.getoption("opshim_verify")
        patch = opshim.patch(report=False, verify="once" if choice == "once" else bool(choice))
        self._session = self._stack.enter_context(patch)

    def pytest_report_header(self) -> str:
        return f"opshim: {self._session.report.backend_label}, as the device {self.chosen}"

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Under pytest-xdist, each worker sends its report here."""
        if data := getattr(node, "workeroutput", {}).get(_NAME):
            self._of_workers.append(opshim.Report.from_dict(data))

    @pytest.hookimpl(trylast=True)  # after the last fixtures have been torn down
    def pytest_sessionfinish(self) -> None:
        self._stack.close()
        self._report = opshim.Report.merge(self._of_workers or self._session.report)
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[_NAME] = self._report.to_dict()
        elif self._path is not None:
            self._report.save(self._path)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._report is None or self._config.getoption("collectonly"):
            return
        terminalreporter.section("opshim")
        width = self._config.get_terminal_writer().fullwidth
        terminalreporter.write(self._report.to_text(width))
        if not self._report.ops:
            terminalreporter.line("Tests reach the device through the `device` fixture.")
        if self._path is not None:
            terminalreporter.line(f"opshim: wrote {self._path}")
