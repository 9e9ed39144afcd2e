import json

import pytest

from opshim._base.errors import InputError
from opshim.backends.faults import rules_for
from opshim.backends.profile import SIZE_LIMIT, load_faults, load_profile, shipped_profiles
from opshim.conformance.probe.table import Conformance

SMALL = {
    "format": 1,
    "name": "small",
    "kernels": ["aten::mm.out", "aten::neg.out", "aten::abs.out"],
    "faults": [{"op": "aten::mm.out", "status": "wrong", "reason": "<b>|é"}],
    "probe": [["aten::mm.out", 7, 1, 2], ["aten::neg.out", 5, 0, 0]],
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "profile.json"


@pytest.mark.parametrize("name", shipped_profiles())
def test_a_shipped_profile_survives_saving(name, path):
    profile = load_profile(name)
    profile.save(path)
    assert load_profile(path) == profile
    assert load_faults(path) == load_faults(name) == profile.faults


@pytest.mark.parametrize("name", shipped_profiles())
def test_every_shipped_rule_can_be_met(name):
    profile = load_profile(name)
    for fault in profile.faults:
        assert fault.reason
        assert fault.evidence == ("reported" if name in ("directml-0.2.0", "mps") else "observed")
        assert fault.torch_versions or rules_for([fault], profile.version), fault


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_profile_as_windows_saves_it(path, encoding):
    text = json.dumps(SMALL | {"from_the_future": 1}, indent=1, ensure_ascii=False)
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert load_profile(path).faults[0].reason == "<b>|é"


@pytest.mark.parametrize("load", [load_profile, load_faults])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        (json.dumps(SMALL)[:-9], "cut short"),
        ("kernels: []", "not JSON"),
        ("[1, 2]", "opshim"),
        ('{"name": "left-pad", "version": "1.0.0"}', "opshim"),
        (json.dumps(SMALL | {"format": 2}), "upgrade opshim"),
        (json.dumps(SMALL | {"format": "1"}), "no 'format' number"),
        (json.dumps(SMALL | {"kernels": "aten::mm"}), "'kernels' must be a list"),
        (json.dumps(SMALL | {"faults": {}}), "'faults' must be a list"),
        (json.dumps(SMALL | {"faults": [{"op": "aten::mm"}]}), "needs an 'op' and a 'status'"),
        (json.dumps(SMALL | {"probe": [["aten::mm", 1]]}), "'probe' must be"),
        (json.dumps(SMALL | {"unsupported_dtypes": ["double"]}), "dtype names"),
    ],
)
def test_a_damaged_foreign_or_newer_file_is_refused(path, load, text, cause):
    path.write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=cause) as caught:
        load(path)
    assert path.name in str(caught.value)


def test_an_oversized_file_is_refused(path):
    with open(path, "wb") as file:
        file.truncate(SIZE_LIMIT + 1)
    with pytest.raises(InputError, match="larger than the limit"):
        load_profile(path)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(InputError, match=r"no profile 'vulcan'.*vulkan"):
        load_profile("vulcan")


def test_a_report_with_only_the_fixed_keys_gives_faults_but_no_profile(path):
    rows = [
        {"op": "aten::mm", "status": "wrong", "route": "cpu", "calls": 1},
        {"op": "aten::amax.out", "status": "missing", "route": "cpu", "calls": 1},
    ]
    path.write_text(json.dumps({"format": 1, "ops": rows}), encoding="utf-8")
    assert [(fault.op, fault.when) for fault in load_faults(path)] == [("aten::mm", ())]
    with pytest.raises(InputError, match="a report, not a profile"):
        load_profile(path)


def test_the_conformance_table(path):
    path.write_text(json.dumps(SMALL), encoding="utf-8")
    table = Conformance(load_profile(path))
    assert "1 of 2 probed kernels agreed" in table.to_markdown()
    assert "3/10" in table.to_text()
    assert "<b>|" not in table.to_html() + table.to_markdown()
    assert table.to_dict()["unreached"] == ["aten::abs.out"]
