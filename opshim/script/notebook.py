"""`%load_ext opshim`: a patch and a redirect that last from cell to cell."""

from contextlib import ExitStack
from typing import Any

from opshim._base.errors import OpshimError
from opshim.devices import discovery
from opshim.devices.emulated import emulate
from opshim.report import Report
from opshim.script.steering import redirect
from opshim.session.patching import Session

_USAGE = "%opshim [BACKEND | --emulate PROFILE | report | off]"


class _Notebook:
    def __init__(self) -> None:
        self._stack = ExitStack()
        self._session: Session | None = None
        self._shown: set[tuple[str, str, str]] = set()

    def magic(self, line: str) -> Report | None:
        """Run the following cells on a device, with its gaps filled and CUDA redirected to it.

        %opshim                     the best device of this machine
        %opshim opencl              that backend
        %opshim --emulate directml  that backend's gaps, on any machine
        %opshim report              what has run so far
        %opshim off                 end it
        """
        from IPython.core.error import UsageError

        try:
            match line.split(maxsplit=1):
                case ["off"]:
                    self.stop()
                case ["report"] if self._session is None:
                    raise UsageError("there is no report yet: choose a device with %opshim")
                case ["report"] if self._session is not None:
                    return self._report(self._session)
                case ["--emulate", profile]:
                    self._start(emulate(profile.strip().strip("\"'")))
                case [] | [_] if not line.strip().startswith("-"):
                    self._start(discovery.device(line.strip() or None))
                case _:
                    raise UsageError(_USAGE)
        except OpshimError as error:
            raise UsageError(str(error)) from None
        return None

    def _start(self, device: Any) -> None:
        self.stop()
        self._session = self._stack.enter_context(redirect(device, report=False))
        self._shown.clear()
        print(f'opshim: "cuda" and "mps" now mean {device}')

    def stop(self) -> None:
        self._stack.close()

    def _report(self, session: Session) -> Report:
        report = session.report
        self._shown.update(row.key for row in report.gaps)
        return report

    def after_cell(self, result: Any) -> None:
        """Show the report under a cell that met a new gap."""
        from IPython.display import display

        session = self._session
        if session and any(row.key not in self._shown for row in session.report.gaps):
            display(self._report(session))


_notebook = _Notebook()


def load_ipython_extension(shell: Any) -> None:
    shell.register_magic_function(_notebook.magic, magic_name="opshim")
    shell.events.register("post_run_cell", _notebook.after_cell)


def unload_ipython_extension(shell: Any) -> None:
    _notebook.stop()
    shell.events.unregister("post_run_cell", _notebook.after_cell)
    del shell.magics_manager.magics["line"]["opshim"]
