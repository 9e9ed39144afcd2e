"""Runs on the oldest torch as well as the newest."""

import pytest

from opshim.backends.faults import rules_for
from opshim.backends.profile import load_profile, shipped_profiles


@pytest.mark.parametrize("name", shipped_profiles())
def test_no_shipped_rule_names_an_argument_that_its_op_lacks(name, recwarn):
    profile = load_profile(name)
    rules_for([*profile.faults, *profile.slow], None)
    assert [str(warning.message) for warning in recwarn] == []
