"""verify="once". Each new patch reads the cache folder afresh, as a later run does."""

import json

import pytest
import torch

import opshim
from opshim.impls import decompositions
from opshim.report import Comparison, Report
from opshim.routing.verify import circumstances, verdicts
from tests.support import rows, run_python
from tests.verifying import checked_bytes

aten = torch.ops.aten
X = torch.linspace(-1, 2, 12).view(3, 4)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPSHIM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "verdicts"


def tanh(device, *inputs, **options):
    """The report of a run whose results were right."""
    there = [x.to(device) for x in inputs or [X]]
    with opshim.patch(**{"report": False, "verify": "once", **options}) as session:
        results = [x.tanh() for x in there]
    torch.testing.assert_close([y.cpu() for y in results], [x.cpu().tanh() for x in there])
    return session.report


def test_a_right_kind_is_checked_in_the_first_run_only(device):
    assert checked_bytes(tanh(device)) > 0
    assert checked_bytes(tanh(device, X, torch.randn(7, 50))) == 0
    assert checked_bytes(tanh(device, verify=True)) > 0
    for other in (X.half(), X.t(), X[0], X[:1], torch.randn(300, 300)):
        assert checked_bytes(tanh(device, other)) > 0


def test_a_remembered_fault_is_avoided_and_reported(device, plant):
    calls = []
    plant("aten::tanh", lambda x: calls.append(1) or x.sin())
    first, later = tanh(device), tanh(device, torch.randn(5, 6))
    assert (len(calls), checked_bytes(later)) == (1, 0)
    assert later.faults == first.faults != []
    (row,) = rows(later, op="aten::tanh")
    assert (row.status, row.reason) == ("wrong", first.faults[0]["reason"])


def test_a_remembered_fault_of_a_route(monkeypatch):
    device = opshim.emulate("directml", without=["aten::tanh"])
    find, fakes = decompositions.find, {aten.tanh.default: [aten.neg], aten.tanh.out: [aten.neg]}
    monkeypatch.setattr(decompositions, "find", lambda op: fakes.get(op) or find(op))
    for _ in range(2):
        assert [row.route for row in rows(tanh(device), status="wrong")] == ["cpu"]


def test_verdicts_on_the_autograd_key_are_kept(device, plant):
    calls = []
    plant("aten::tanh", lambda x: calls.append(1) or x.sin(), "AutogradPrivateUse1", raw=True)
    reports = [tanh(device, X.clone().requires_grad_()) for _ in range(2)]
    assert len(calls) == 1
    assert all(rows(report, op="aten::tanh", status="wrong") for report in reports)


def test_zeros_do_not_vouch_for_a_kind(device, plant):
    plant("aten::tanh", torch.sin)
    tanh(device, *[X * 0] * 15, X)
    tanh(device, X[0] * 0)
    tanh(device, X[0])


def test_varying_sizes_are_not_checked_without_bound(device, cache):
    def run(sizes):
        with opshim.patch(report=False, verify="once") as session:
            for n in sizes:
                x = (torch.rand(n, n + 1) + 1).to(device)
                torch.cat([x] * n).triu(-n).sum(0).topk(n)
                x.new_ones(n, 2).mul_(n + 0.25)[1:].roll(n, 0)
        return checked_bytes(session.report), [path.read_bytes() for path in cache.iterdir()]

    checked, files = run(range(2, 14))
    assert checked > 0
    assert run(range(14, 40)) == (0, files)


@pytest.mark.parametrize(
    "options",
    [{"routes": ["cpu"]}, {"force": {"aten::exp": "cpu"}}, {"faults": False}],
    ids=lambda options: next(iter(options)),
)
def test_a_verdict_depends_on_the_keywords(device, options):
    tanh(device)
    assert checked_bytes(tanh(device, **options)) > checked_bytes(tanh(device)) == 0


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (circumstances, "driver_of", lambda backend, index: "a newer driver"),
        (circumstances, "driver_of", lambda backend, index: None),
        (circumstances, "__version__", "9"),
        (torch.version, "git_version", "another"),
    ],
)
def test_a_fault_does_not_outlive_its_setup(device, plant, monkeypatch, owner, name, value):
    kernel = [torch.sin]
    plant("aten::tanh", lambda x: kernel[0](x))
    assert tanh(device).faults
    kernel[0] = torch.tanh
    monkeypatch.setattr(owner, name, value)
    report = tanh(device)
    assert (report.faults, checked_bytes(report) > 0) == ([], True)


def test_a_verdict_depends_on_the_precision_of_products(device):
    tanh(device)
    torch.set_float32_matmul_precision("high")
    try:
        assert checked_bytes(tanh(device)) > 0
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_rule_for_large_calls_does_not_vouch_for_small_ones(device, plant, tmp_path):
    plant("aten::tanh", torch.sin)
    rule = {"op": "aten::tanh", "status": "wrong", "when": [{"min_numel": 20}]}
    Report({"name": "directml", "emulated": True}, faults=[rule]).save(tmp_path / "rules.json")
    for x in (torch.randn(5, 5), X):
        tanh(device, x, faults=tmp_path / "rules.json")


def test_a_call_that_raised_does_not_vouch_for_the_kernel(device, plant):
    def kernel(x):
        if x.numel() > 20:
            raise RuntimeError("too large")
        return x.sin()

    plant("aten::tanh", kernel)
    for x in (torch.randn(5, 5), X):
        tanh(device, x)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 3],
        lambda data: data.replace(b"float32", b"float64"),
        lambda data: data.split(b"\n")[-1],
        lambda data: bytes(range(256)) * 9,
        lambda data: data.decode().encode("utf-16"),
    ],
)
def test_a_damaged_file_only_costs_a_check(device, plant, cache, damage):
    plant("aten::tanh", torch.sin)
    tanh(device)
    (path,) = cache.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert checked_bytes(tanh(device)) > checked_bytes(tanh(device)) == 0


def test_a_cache_that_cannot_be_written_is_only_noted(device, plant, cache):
    cache.parent.write_text("a file in the folder's place", encoding="utf-8")
    plant("aten::tanh", torch.sin)
    report = tanh(device, X, X)
    assert sum("could not be kept" in note for note in report.notes) == 1


def test_the_folder_stays_within_its_limits(device, cache, monkeypatch):
    monkeypatch.setattr(verdicts, "_MOST_BYTES", 100)
    monkeypatch.setattr(verdicts, "_MOST_FILES", 2)
    for name in ("exp", "sin", "cos", "cos"):
        tanh(device, *(torch.randn([2] * rank) for rank in range(5)), force={name: "cpu"})
        assert all(path.stat().st_size < 150 for path in cache.iterdir())
    assert len([*cache.iterdir()]) == 2


def test_two_runs_at_once_lose_nothing(device):
    one, other = (verdicts.Verdicts("a setup", pytest.fail) for _ in range(2))
    for number in range(6):
        (one, other)[number % 2].keep(number, 0)
    later = verdicts.Verdicts("a setup", pytest.fail)
    assert [later.checks_left(number, 1) for number in range(7)] == [0] * 6 + [1]


@pytest.mark.parametrize(
    ("outer", "inner", "both"),
    [("once", False, "once"), (False, "once", "once"), (True, "once", True), ("once", True, True)],
)
def test_the_stricter_of_nested_patches_holds(device, outer, inner, both):
    tanh(device)
    with opshim.patch(report=False, verify=outer) as session:
        report = tanh(device, verify=inner, trace=False)
    assert (session.report.verified, report.verified) == (outer, both)
    assert bool(checked_bytes(report)) is (both is True)


@pytest.mark.parametrize("value", ["always", 1, None, ["once"]])
def test_another_value_is_refused(value):
    with pytest.raises(opshim.InputError, match="'once'"):
        opshim.patch(verify=value)


@pytest.mark.parametrize(
    ("verify", "words"),
    [(False, "were not checked"), ("once", "once for each kind"), (True, "each new shape")],
)
def test_every_format_says_whether_results_were_checked(device, verify, words):
    report = tanh(device, verify=verify)
    for page in (report, Comparison([report, report])):
        assert all(
            words in text for text in (page.to_text(200), page.to_markdown(), page.to_html())
        )
    assert Report.from_dict(json.loads(report.to_json())).verified == verify
    assert Report.merge(report, tanh(device, verify=True)).verified == verify


def test_an_emulated_audit_checks_nothing(device):
    assert opshim.audit(torch.nn.Linear(4, 2), X, device).verified is False


def test_another_process_finds_the_verdicts(tmp_path):
    script, path = tmp_path / "train.py", tmp_path / "report.json"
    script.write_text(
        "import torch\n"
        "model = torch.nn.Linear(4, 3).cuda()\n"
        "model(torch.randn(5, 4).cuda()).sigmoid().erfinv().sum().backward()\n",
        encoding="utf-8",
    )
    checked = []
    for seed, words in enumerate((["run", "--verify", "once"], ["audit", "--verify=once"]), 1):
        words += ["--emulate", "directml", "-o", path, script]
        done = run_python("-m", "opshim", *words, env={"PYTHONHASHSEED": str(seed)})
        assert done.returncode == 0, done.stderr
        checked.append(checked_bytes(Report.load(path)))
    assert checked[0] > checked[1] == 0
