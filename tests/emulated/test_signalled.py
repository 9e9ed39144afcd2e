"""What a signal handler raises reaches the user, also where opshim expects errors of that class."""

import inspect
import signal
import sys

import torch

import opshim
from opshim._base.package import FOLDER


class Stop(TimeoutError, RuntimeError):
    """A timer's handler raises the first, and that of DataLoader the second."""


def stop(number, frame):
    raise Stop


class Signaller:
    """Sends the signal as opshim first calls a function from a line that has not had one."""

    def __init__(self):
        self.lines, self.sent = set(), None

    def __call__(self, frame, event, _):
        caller = frame.f_back
        if event == "call" and caller and caller.f_code.co_filename.startswith(str(FOLDER)):
            line = caller.f_code.co_filename, caller.f_lineno
            # Python drops what is raised while it closes a generator.
            if line not in self.lines and not frame.f_code.co_flags & inspect.CO_GENERATOR:
                self.lines.add(line)
                self.sent = line
                sys.setprofile(None)
                signal.raise_signal(signal.SIGTERM)


def test_at_every_call_that_opshim_makes(device, monkeypatch, tmp_path):
    monkeypatch.setenv("OPSHIM_CACHE_DIR", str(tmp_path))
    x, signaller, lost = torch.ones(3, 4).to(device), Signaller(), []
    before = signal.signal(signal.SIGTERM, stop)
    try:
        with opshim.patch(report=False, verify="once") as session:
            while True:
                signaller.sent = None
                try:
                    sys.setprofile(signaller)
                    x[:, ::2].relu().lgamma_()
                    x[:, ::2].i0_()
                except Stop:
                    continue
                finally:
                    sys.setprofile(None)
                if signaller.sent is None:
                    break
                lost.append(signaller.sent)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert len(signaller.lines) > 100 and not lost and not session.report.faults
    assert torch.is_grad_enabled()
