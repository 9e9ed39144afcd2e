"""A profile's optional `slow` key."""

import pytest

from opshim._base.errors import InputError
from opshim.backends.faults import rules_for
from opshim.backends.live import Backend
from opshim.backends.profile import Profile, load_profile
from opshim.routing import Router
from opshim.routing.options import Options

BARE = {"format": 1, "kernels": []}


def test_the_rules_are_saved_and_the_key_is_optional():
    profile = load_profile("ocl")
    assert profile.slow
    assert Profile.from_dict(profile.to_dict()) == profile
    assert "slow" not in Profile.from_dict(BARE).to_dict()


def test_every_shipped_rule_names_an_op_and_its_arguments():
    for rule in load_profile("ocl").slow:
        assert rules_for([rule], None), rule


def test_emulation_ignores_them():
    backend = Backend("ocl", "ocl", "PrivateUse1", profile=load_profile("ocl"), emulated=True)
    assert not Router(backend, Options()).slow


@pytest.mark.parametrize(
    ("slow", "message"),
    [
        ({}, "'slow' must be a list"),
        (["aten::mm"], "must be an object"),
        ([{"op": "aten::mm"}], "needs an 'op' and 'platforms'"),
        ([{"op": "aten::mm", "platforms": "any"}], "a list of names"),
        ([{"op": "aten::mm", "platforms": [], "wehn": []}], "unknown key 'wehn'"),
        ([{"op": "aten::mm", "platforms": [], "when": [{"min_numel": -1}]}], "whole number"),
    ],
)
def test_a_bad_rule_is_refused(slow, message):
    with pytest.raises(InputError, match=message):
        Profile.from_dict(BARE | {"slow": slow})
