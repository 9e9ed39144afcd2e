"""Turns the sightings in a log into one finding for each op and backend."""

import re
from collections.abc import Iterator
from functools import cache

import torch

from opshim._torch.ops import Op, lookup, overloads
from opshim.backends import live, registry
from opshim.backends.profile import Profile, load_profile, shipped_profiles
from opshim.routing.routes import selectable
from opshim.tools.explain import catalogue
from opshim.tools.explain.causes import CAUSES, KINDS, LOOKALIKES, UNNAMED, Cause
from opshim.tools.explain.explanation import Finding
from opshim.tools.explain.messages import MESSAGES, OUT_OF_TREE, WITH_GAPS, WORDS
from opshim.tools.explain.scanning import Scan, Sighting, Tally
from opshim.tools.ops.forecast import Forecast, needs_kernel

_LIST_REACH = 4000  # how far below a message a bare name still belongs to it
_MOST_SUGGESTIONS = 25  # each is a search of every op's name
_LAYOUT = re.compile(r"(?:autograd|autocast)?(sparsecsr|sparse|quantized|nestedtensor|mkldnn)?(.*)")
_BACKENDS = {key: name for name, m in MESSAGES.items() for key in m.dispatch_keys}
_BACKENDS |= {**WORDS, "privateuseone": UNNAMED}


def findings_in(scan: Scan, backend: str = "") -> list[Finding]:
    """In the order of the log. `backend` is for the messages that name none."""
    findings: list[Finding] = []
    for sighting, tally, name in _named(scan):
        source, cause = _interpret(sighting, name.op)
        finding = Finding(name.op, source, cause, tally.count, name.written)
        finding.last = tally.last
        finding.warned = tally.warned or cause.name in ("fallback", "lowering")
        if cause.name == "broken_fallback":
            finding.broke_on = next((f.op for f in reversed(findings) if f.op != name.op), None)
        findings.append(finding)
    _attribute(findings, scan, backend)
    findings = _merged(findings)
    unknown = [f for f in findings if f.op.startswith("aten::") and not overloads(f.op)]
    for finding in unknown:
        finding.notes.append(f"torch {torch.__version__} has no such op: yours may differ.")
    for finding in unknown[:_MOST_SUGGESTIONS]:
        if (near := catalogue.nearest(finding.op)) != finding.op:
            finding.nearest = near
    missing = frozenset(finding.op for finding in findings)
    for finding in findings:
        if finding.cause.name not in LOOKALIKES:
            _add_forecast(finding, missing)
    return findings


def _interpret(sighting: Sighting, op: str) -> tuple[str, Cause]:
    """The backend, or "" if the message names none, and the cause."""
    kind, key = sighting.kind, sighting.key
    for name, messages in MESSAGES.items():
        if kind == "dispatcher" and key in messages.key_causes:
            return name, CAUSES[messages.key_causes[key]]
    layout, device = _LAYOUT.fullmatch(key).groups()  # type: ignore[union-attr]
    backend = _BACKENDS.get(device, device)
    if layout:
        return backend, CAUSES["sparse" if layout.startswith("sparse") else "layout"]
    if backend == "cpu":
        first = _BACKENDS.get(sighting.first_key, sighting.first_key)
        if first in ("", UNNAMED, *WITH_GAPS):
            return first, CAUSES["no_cpu_kernel"]
        return "cpu", CAUSES["cpu_tensors"]
    if op == "aten::_copy_from_and_resize":
        kind = "broken_fallback"
    elif kind == "dispatcher" and op in ("aten::empty.memory_format", "aten::empty_strided"):
        kind = "not_loaded"
    elif backend == "meta":
        kind = "meta"
    elif own := MESSAGES.get(backend):
        kind = own.cause or ("" if op.startswith("aten::") else own.library_cause) or kind
    return backend, CAUSES[KINDS.get(kind, kind)]


def _named(scan: Scan) -> Iterator[tuple[Sighting, Tally, catalogue.Name]]:
    """The sightings that name an op. A bare word must follow a message, or the log be a list."""
    ordered = sorted(scan.sightings.items(), key=lambda item: item[1].position)
    resolved = [(s, tally, name) for s, tally in ordered if (name := catalogue.resolve(s.pieces))]
    listed = sum(len(name.written) * t.count for _, t, name in resolved if name.known)
    reach = scan.length if 2 * listed >= scan.length else -1
    for sighting, tally, name in resolved:
        if sighting.kind == "listed":
            is_op = name.known and tally.position <= reach
        else:
            is_op = name.known or _looks_like_an_op(name)
        if is_op:
            reach = max(reach, tally.position + _LIST_REACH)
            yield sighting, tally, name


def _looks_like_an_op(name: catalogue.Name) -> bool:
    """As opposed to a word of the sentence, or a C++ class in a stack trace."""
    namespace, _, rest = name.op.partition("::")
    if "::" not in name.written:
        return "_" in rest
    return namespace == "aten" or not rest[0].isupper()


def _attribute(findings: list[Finding], scan: Scan, given: str) -> None:
    """Name the backend of the messages that do not, from the rest of the log."""
    named = {f.backend for f in findings if f.backend not in ("", UNNAMED, "cpu", "meta")}
    traces = set(scan.backends) | {
        s.backend for s in scan.symptoms if not (s.generic or s.vague)
    } - {""}
    for finding in findings:
        if finding.backend in ("", UNNAMED) and finding.cause.name not in LOOKALIKES:
            groups = [named, traces, {f.backend for f in findings} & {UNNAMED}]
            if finding.backend == UNNAMED:
                groups = [group & set(OUT_OF_TREE) for group in groups]
            likely = next(filter(None, groups), set())
            finding.backend = given or (min(likely) if len(likely) == 1 else finding.backend)


def _merged(findings: list[Finding]) -> list[Finding]:
    rank = list(CAUSES)
    told = {f.op for f in findings if f.cause.name != "named"}
    merged: dict[tuple[str, str, bool], Finding] = {}
    for finding in findings:
        if finding.cause.name == "named" and finding.op in told:
            continue
        key = finding.op, finding.backend, finding.cause.name in LOOKALIKES
        first = merged.setdefault(key, finding)
        if first is not finding:
            first.count += finding.count
            first.last, first.warned = (
                max(first.last, finding.last),
                first.warned and finding.warned,
            )
            first.cause = min(first.cause, finding.cause, key=lambda c: rank.index(c.name))
    return list(merged.values())


def _add_forecast(finding: Finding, missing: frozenset[str]) -> None:
    """Fill in what newer releases have, and the route."""
    op = _op_of(finding.op)
    profile = load_profile(finding.backend) if finding.backend in shipped_profiles() else None
    if profile is not None and finding.cause.name not in ("sparse", "layout"):
        finding.package = registry.spec_of(profile.backend).distribution
        finding.newest = profile.version
        finding.fixed_in_newest = _has(profile, finding.op, op)
    elif finding.backend in ("", UNNAMED):
        names = [s.name for s in registry.packages().values() if s.name in shipped_profiles()]
        having = [name for name in names if _has(load_profile(name), finding.op, op)]
        if having and finding.cause.name != "sparse":
            finding.notes.append(f"The newest release has it on: {', '.join(having)}.")
    if op is not None and op.name() != finding.op:
        finding.notes.append(f"The overload is not given: this assumes {op.name()}.")
    if op is not None and not needs_kernel(live.delegate_of(op) or op):
        finding.notes.append(f"torch {torch.__version__} builds it from other ops.")
    if not finding.cause.curable or finding.backend == "cpu":
        finding.route = "none"
    elif finding.cause.name == "sparse" or (op is None and not finding.op.startswith("aten::")):
        finding.route = "cpu"
    elif op is not None:
        finding.route = _forecast_for(finding.backend, missing).route(live.delegate_of(op) or op)
    if route := selectable().get(finding.route or ""):
        finding.route_summary = route.summary


def _op_of(name: str) -> Op | None:
    """The op of that name. If its overload was dropped, the first that needs a kernel."""
    exact = lookup(name)
    forms = overloads(name) if exact is None else [exact]
    return next(filter(needs_kernel, forms), forms[0] if forms else None)


def _has(profile: Profile, name: str, op: Op | None) -> bool:
    names = {name} if op is None else {name, op.name(), (live.delegate_of(op) or op).name()}
    return bool(names & (profile.kernels | profile.autograd_kernels))


@cache
def _forecast_for(backend: str, missing: frozenset[str]) -> Forecast:
    """What the log calls missing is missing, whatever a profile says."""
    # A backend that opshim has no profile of is taken to have as much as DirectML.
    assumed = Profile(backend, kernels=load_profile("directml").kernels)
    profile = load_profile(backend) if backend in shipped_profiles() else assumed
    return Forecast(profile, without=missing)
