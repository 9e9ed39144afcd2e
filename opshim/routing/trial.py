"""Planning by trial: a decomposition is chosen if it can run with the CPU forbidden.

Which leaves a decomposition reaches depends on dtypes, ranks, switches and the backend's own
composites and faults. Running it finds all that out, and a trial that succeeds is the real call.
"""

import logging
from collections.abc import Callable, Hashable
from typing import Any

import torch

from opshim._base.bounded import BoundedDict
from opshim._base.errors import Declined
from opshim._torch.ops import Op
from opshim._torch.schema import describe
from opshim.routing.backup import Backup, at_risk
from opshim.routing.failures import Crashed, call_as_final, is_bug, is_final, message_of
from opshim.routing.state import Trial, state

_log = logging.getLogger(__name__)


class Planner:
    """Runs functions on the device alone, and remembers which ones cannot."""

    def __init__(self) -> None:
        #: For each function and kind of call: its obstacle, or "" if it stays on the device.
        self._verdicts: BoundedDict[str] = BoundedDict()

    def run(
        self,
        key: Hashable,
        op: Op,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """The function's result. If it raises Declined, nothing has changed."""
        verdict = self._verdicts.get(key)
        if verdict:
            raise Declined(verdict)
        risked = at_risk(op, args, kwargs)
        backup = Backup(op, risked) if risked and verdict is None else None
        if risked and (backup is None or not backup.whole):
            # An in-place function that has proved itself. A leaf may leave, as it cannot be undone.
            if state.trial is None:
                return call_as_final(function, *args, **kwargs)
            return function(*args, **kwargs)
        random_state = torch.get_rng_state() if describe(op).is_random else None
        outer, bug = state.trial, None
        trial = state.trial = Trial()
        try:
            result = function(*args, **kwargs)
            if not trial.obstacle:
                self._verdicts.remember(key, "")
                return result
            reason = trial.obstacle
        except Declined as declined:
            reason = trial.obstacle or str(declined)
        except Exception as error:
            if is_final(error):
                raise
            _log.debug("The trial of %s raised", op._name, exc_info=True)
            reason = trial.obstacle or f"it raised: {message_of(error)}"
            bug = error if is_bug(error) and not trial.obstacle else None
        finally:
            state.trial = outer
        # Inside another trial, the obstacle may be no more than the op that that one stands for.
        if trial.obstacle and outer is None:
            self._verdicts.remember(key, trial.obstacle)
        if backup is not None:
            backup.restore()
        if random_state is not None:
            torch.set_rng_state(random_state)
        raise Declined(reason) if bug is None else Crashed(bug)
