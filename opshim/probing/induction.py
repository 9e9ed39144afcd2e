"""Finds the few conditions that tell a kernel's bad calls from its good ones. Imports no torch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from opshim.backends.rules import Condition, Fault, exact_name

Traits = frozenset[Condition]

# Where several traits explain the calls equally well, the likeliest cause comes first.
_SUSPECTS = (
    *("empty", "dtype", "contiguous", "given"),
    *("shape_unlike", "dtype_unlike", "value", "rank"),
)
_LISTS = ("dtype", "rank", "value")


@dataclass(frozen=True)
class Trial:
    """One call of a kernel. Each of its `traits` is a condition with a single test.

    A right call that proves nothing has no traits.
    """

    op: str
    traits: Traits
    status: str = "native"
    reason: str = ""
    aborts: bool = False

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Trial:
        """Reads what a worker sends, in which a trait is `[argument, test, value]`."""
        traits = frozenset(_condition(*trait) for trait in data["traits"])
        return cls(data["op"], traits, data.get("status", "native"), data.get("reason", ""))


@lru_cache(maxsize=None, typed=True)
def _condition(arg: str, test: str, value: Any) -> Condition:
    return Condition(arg, **{test: (value,) if test in _LISTS else value})  # type: ignore[arg-type]


def induce(trials: Iterable[Trial]) -> list[Fault]:
    """Rules that cover every bad call, and spare the good ones that can be told from them."""
    by_op: dict[str, list[Trial]] = {}
    for trial in dict.fromkeys(trials):
        by_op.setdefault(trial.op, []).append(trial)
    return [fault for op in sorted(by_op) for fault in _merged(_rules_of(by_op[op]))]


def _rules_of(trials: Sequence[Trial]) -> list[Fault]:
    bad = [trial for trial in trials if trial.status != "native"]
    bad.sort(key=lambda t: (not t.aborts, t.status, sorted(map(_preference, t.traits)), t.reason))
    # A kernel that is right on some values and wrong on others cannot be trusted on any.
    good = [t.traits for t in trials if not any(b.traits <= t.traits for b in bad)]
    good = [traits for traits in good if traits]
    rules = []
    while bad:
        seed = bad[0]
        alike = [t.traits for t in bad if (t.status, t.aborts) == (seed.status, seed.aborts)]
        when = _separating(seed.traits, alike, good)
        conditions = tuple(sorted(when, key=_preference))
        op = exact_name(seed.op)
        rules.append(Fault(op, seed.status, seed.reason, when=conditions, aborts=seed.aborts))
        bad = [trial for trial in bad if not when <= trial.traits]
    return rules


def _separating(seed: Traits, bad: list[Traits], good: list[Traits]) -> Traits:
    """Traits of `seed` that no good call has all of, and that as many bad calls as possible do."""
    chosen: list[Condition] = []
    spared = good
    while spared:

        def merit(trait: Condition, bad: list[Traits] = bad, good: list[Traits] = spared) -> float:
            kept = sum(trait in traits for traits in bad)
            return kept * (1 - sum(trait in traits for traits in good) / len(good)) ** 2

        chosen.append(best := max(sorted(seed, key=_preference), key=merit))
        bad = [traits for traits in bad if best in traits]
        spared = [traits for traits in spared if best in traits]
    when = frozenset(chosen)
    for trait in chosen:
        if not any(when - {trait} <= traits for traits in good):
            when -= {trait}
    return when


def _test_of(trait: Condition) -> str:
    return next(name for name in _SUSPECTS if getattr(trait, name) not in (None, ()))


def _preference(trait: Condition) -> tuple[int, bool, str]:
    is_ordinary = trait.empty is False or trait.contiguous is True
    rank = len(_SUSPECTS) if is_ordinary else _SUSPECTS.index(_test_of(trait))
    return rank, trait.arg not in ("self", "input"), repr(trait)


def _merged(rules: list[Fault]) -> list[Fault]:
    """Joins rules that differ in one dtype, rank or value into one that lists them."""
    kept: list[Fault] = []
    for rule in rules:
        for index, other in enumerate(kept):
            if (joined := _joined(other, rule)) is not None:
                kept[index] = joined
                break
        else:
            kept.append(rule)
    return kept


def _joined(first: Fault, second: Fault) -> Fault | None:
    ours, theirs = set(first.when) - set(second.when), set(second.when) - set(first.when)
    if (first.status, first.aborts, len(ours), len(theirs)) != (second.status, second.aborts, 1, 1):
        return None
    one, other = ours.pop(), theirs.pop()
    test = _test_of(one)
    if (one.arg, test) != (other.arg, _test_of(other)) or test not in _LISTS:
        return None
    values: Any = (*getattr(one, test), *getattr(other, test))
    both = replace(one, **{test: values})
    return replace(first, when=tuple(both if c == one else c for c in first.when))
