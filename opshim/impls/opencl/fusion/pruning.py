"""After fusion: drops the stores that nothing loads any more, and the work that only fed them."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import replace
from functools import partial

from opshim.impls.opencl.fusion.steps import Access, Statement, Step, accesses_in


def without_dead_stores(steps: Iterable[Step], kept: Set[int]) -> list[Step]:
    """`kept` are the blocks that outlive the steps."""
    live, found = set(kept), []
    for step in reversed(list(steps)):
        if step.launches is None:
            step = _without_copies(_pruned(step, live))
        elif step.is_pointwise and not step.writes & live and not step.before[0].checks:
            continue
        if step.launches or step.before or step.fold:
            live |= step.reads
            found.append(step)
    return found[::-1]


def _pruned(step: Step, live: Set[int]) -> Step:
    def stored_of(arguments: dict[str, Access], later: set[object]) -> set[str]:
        return {n for n, a in arguments.items() if a.block in live and a.place not in later}

    def prune(
        statements: Sequence[Statement], wanted: set[object], later: set[object]
    ) -> tuple[Statement, ...]:
        """`wanted` are the places that the code after these reads, and `later` those it stores."""
        found = []
        for each in reversed(statements):
            results = {n: a for n, a in each.arguments.items() if type(a) is Access and a.stores}
            stored = each.stored & stored_of(results, later)
            if stored or each.checks or any(a.place in wanted for a in results.values()):
                later |= {results[name].place for name in stored}
                wanted |= {a.place for a in accesses_in(each.arguments) if a.loads}
                found.append(replace(each, stored=stored))
        return tuple(found[::-1])

    if (fold := step.fold) is None:
        return step.changed(before=prune(step.before, set(), set()))
    wanted: set[object] = set()
    later: set[object] = set()
    after_apply = prune(step.after_apply, wanted, later)
    results = {n: a for n, a in fold.inner.items() if type(a) is Access and a.role == "write"}
    unstored = frozenset(results) - stored_of(results, later)
    wanted |= {access.place for access in accesses_in(fold.inner)}
    return step.changed(
        before=prune(step.before, wanted, later),
        fold=replace(fold, unstored=unstored),
        after_apply=after_apply,
        after_finish=prune(step.after_finish, set(), set()),
    )


def _without_copies(step: Step) -> Step:
    """Reads the source of each copy that is not stored.

    A graph with symbolic sizes has more copies than one without, and should need no new program.
    """
    for index, each in enumerate(step.before):
        if each.copies and not each.stored:
            source, copy = sorted(accesses_in(each.arguments), key=lambda access: access.stores)
            rest = step.changed(before=step.before[index + 1 :])
            if not any(a.stores and a.block in (source.block, copy.block) for a in rest.accesses()):
                rest = rest.moved(step.shape, partial(_redirected, copy, source))
                return _without_copies(rest.changed(before=step.before[:index] + rest.before))
    return step


def _redirected(copy: Access, source: Access, access: Access) -> Access:
    return source._replace(dtype=access.dtype) if access.place == copy.place else access
