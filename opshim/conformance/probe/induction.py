"""Finds the few conditions that tell a kernel's bad calls from its good ones. Imports no torch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from opshim.backends.rules import ANY_INPUT, Condition, Fault, exact_name

Traits = frozenset[Condition]
ENDS_THE_PROCESS = "it ends the process"

# Where several traits explain the calls equally well, the likeliest cause comes first.
_SUSPECTS = (
    *("empty", "min_rank", "dtype", "contiguous", "given"),
    *("shape_unlike", "dtype_unlike", "promotes", "below", "number", "value", "rank"),
    "nan",
)
_NAN = Condition(ANY_INPUT, nan=True)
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
    #: The repair that would put back a NaN that it lost.
    repair: str = ""

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Trial:
        """Reads what a worker sends, in which a trait is `[argument, test, value]`."""
        traits = frozenset(_condition(*trait) for trait in data["traits"])
        status, reason = data.get("status", "native"), data.get("reason", "")
        aborts, repair = status == "aborts", data.get("repair", "") if _NAN in traits else ""
        return cls(data["op"], traits, "failed" if aborts else status, reason, aborts, repair)


@lru_cache(maxsize=None, typed=True)
def _condition(arg: str, test: str, value: Any) -> Condition:
    return Condition(arg, **{test: (value,) if test in _LISTS else value})  # type: ignore[arg-type]


def induce(trials: Iterable[Trial]) -> list[Fault]:
    """Rules that cover every bad call, and spare the good ones that can be told from them."""
    by_op: dict[str, list[Trial]] = {}
    for trial in dict.fromkeys(trials):
        by_op.setdefault(trial.op, []).append(trial)
    return [fault for op in sorted(by_op) for fault in _all_rules(by_op[op])]


def _all_rules(trials: Sequence[Trial]) -> list[Fault]:
    """The calls that read a NaN cannot be told by their traits, so they get one rule at the end."""
    rules = _rules_of([trial for trial in trials if _NAN not in trial.traits])
    left = sorted((t for t in trials if _NAN in t.traits and not _covered(t, rules)), key=_severity)
    if not left:
        return _merged(rules)
    repair = left[0].repair if all(trial.repair for trial in left) else ""
    return [*_merged(rules), replace(_rule(left[0], frozenset([_NAN])), repair=repair)]


def _rules_of(trials: Sequence[Trial]) -> list[Fault]:
    """Rules for the ordinary calls, then for high ranks and mixed dtypes if those still go wrong.

    Such samples are too few to tell which calls are safe, so their rules cover the whole kind.
    """
    seen = {trait for trial in trials for trait in trial.traits}
    rare = {trait for trait in seen if _is_rare(trait, trials)}
    rules = _narrow_rules([trial for trial in trials if not rare & trial.traits])
    left = [t for t in trials if t.status != "native" and not _covered(t, rules)]
    left.sort(key=_severity)
    ranks = {
        trial: max((t.min_rank or 0 for t in trial.traits & rare), default=0) for trial in left
    }
    if deep := [trial for trial in left if ranks[trial]]:
        # A call that is unusual in both ways is put down to its rank, if other such calls fail.
        alone = [t for t in deep if all(trait.min_rank for trait in t.traits & rare)] or deep
        least = min(ranks[trial] for trial in alone)
        rules.append(_rule(alone[0], frozenset([Condition(min_rank=least)])))
        left = [trial for trial in left if ranks[trial] < least]
    seeds = {trait: t for t in reversed(left) for trait in t.traits & rare if not trait.min_rank}
    return rules + [_rule(seeds[t], frozenset([t])) for t in sorted(seeds, key=_preference)]


def _is_rare(trait: Condition, trials: Sequence[Trial]) -> bool:
    """Whether it is a high rank or a mix of dtypes, and no part of the op's usual calls."""
    is_operand = trait.arg in ("other", "exponent", "tensor1", "tensor2", "end", "value")
    unusual = trait.min_rank or trait.promotes or (trait.dtype_unlike and is_operand)
    return bool(unusual) and any(t.traits and trait not in t.traits for t in trials)


def _covered(trial: Trial, rules: list[Fault]) -> bool:
    return any(trial.traits.issuperset(rule.when) for rule in rules)


def _severity(trial: Trial) -> tuple[Any, ...]:
    traits = sorted(map(_preference, trial.traits))
    return not trial.aborts, trial.status == "missing", trial.status, traits, trial.reason


def _rule(seed: Trial, when: Traits) -> Fault:
    conditions = tuple(sorted(when, key=_preference))
    return Fault(exact_name(seed.op), seed.status, seed.reason, when=conditions, aborts=seed.aborts)


def _narrow_rules(trials: Sequence[Trial]) -> list[Fault]:
    bad = [trial for trial in trials if trial.status != "native"]
    bad.sort(key=_severity)
    # A kernel that is right on some values and wrong on others cannot be trusted on any.
    good = [t.traits for t in trials if not any(b.traits <= t.traits for b in bad)]
    good = [traits for traits in good if traits]
    rules = []
    while bad:
        seed = bad[0]
        alike = [t.traits for t in bad if (t.status, t.aborts) == (seed.status, seed.aborts)]
        when = _separating(seed.traits, alike, good)
        rules.append(_rule(seed, when))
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
