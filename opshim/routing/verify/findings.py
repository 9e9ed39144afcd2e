"""What the checks have found so far: the faults, and which calls are still to be checked."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from opshim._base.bounded import BoundedDict
from opshim._torch.ops import Op
from opshim.backends.faults import matches
from opshim.backends.rules import Fault, exact_name
from opshim.routing.verify.verdicts import Verdicts

# A signature whose results were all zeros is checked again, up to this many times in all.
_CHECKS = 3
# A kind stands for many more calls, such as one for each parameter while the optimizer's state is
# still zero. So it gets more checks, at calls that lie ever further apart.
_CHECKS_OF_A_KIND = 12
# An op with more kinds of wrong call than this is not trusted with any.
_MOST_FAULTS = 12


class Findings:
    """With `verdicts`, it starts from what earlier runs found, and can add to that."""

    def __init__(self, verdicts: Verdicts | None = None) -> None:
        self.verdicts = verdicts
        self._checks_left: BoundedDict[int] = BoundedDict()
        self._calls: BoundedDict[int] = BoundedDict()
        #: By the op's name as a rule spells it.
        self._faults: dict[str, list[Fault]] = {}
        for fault in verdicts.faults if verdicts else ():
            self.add(fault)

    def is_due(self, key: Hashable) -> bool:
        """Whether to check this call. Ask once for each."""
        if not self._left(key):
            return False
        if self.verdicts is None:
            return True
        calls = self._calls.get(key, 0) + 1
        self._calls.remember(key, calls)
        return calls <= _CHECKS or calls.bit_count() == 1

    def settle(self, key: Hashable, for_good: bool = True, lasting: bool = False) -> None:
        """Count a check. A `lasting` one holds for later runs too."""
        left = 0 if for_good else max(self._left(key) - 1, 0)
        self._checks_left.remember(key, left)
        if lasting and self.verdicts is not None:
            self.verdicts.keep(key, left)

    def _left(self, key: Hashable) -> int:
        left = self._checks_left.get(key)
        if left is None:
            left = self.verdicts.checks_left(key, _CHECKS_OF_A_KIND) if self.verdicts else _CHECKS
            self._checks_left.remember(key, left)
        return left

    def fault_for(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Fault | None:
        known = self._faults.get(exact_name(op.name()), ()) if self._faults else ()
        return next((fault for fault in known if matches(fault, op, args, kwargs)), None)

    def add(self, fault: Fault) -> Fault:
        """Returns the fault as it now holds, which may be for every call of its op."""
        others = [other for other in self._faults.get(fault.op, ()) if other.when != fault.when]
        if len(others) >= _MOST_FAULTS:
            avoid = {route: None for known in (fault, *others) for route in known.avoid}
            fault, others = replace(fault, when=(), avoid=tuple(avoid)), []
        self._faults[fault.op] = [fault, *others]
        return fault

    def keep(self, fault: Fault | None) -> None:
        """Hand a fault on to later runs."""
        if fault is not None and self.verdicts is not None:
            self.verdicts.keep_fault(fault)
