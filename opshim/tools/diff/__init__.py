"""What changed between two profiles, or between two reports. Imports no torch."""

import os

from opshim._base.errors import InputError
from opshim._base.files import read_json
from opshim.backends.profile import Profile, load_profile, shipped_profiles
from opshim.report import Report, schema
from opshim.tools.diff.profiles import ProfileDiff
from opshim.tools.diff.reports import ReportDiff


def compare(old: str, new: str) -> ProfileDiff | ReportDiff:
    """Each argument is a path, or a shipped profile's name."""
    first, second = _load(old), _load(new)
    if isinstance(first, Profile) and isinstance(second, Profile):
        return ProfileDiff(first, second)
    if isinstance(first, Report) and isinstance(second, Report):
        return ReportDiff(first, second)
    kinds = [type(item).__name__.lower() for item in (first, second)]
    raise InputError(f"{old} is a {kinds[0]} and {new} is a {kinds[1]}: give two of one kind")


def _load(name: str) -> Profile | Report:
    if name in shipped_profiles():
        return load_profile(name)
    if not os.path.exists(name):
        known = ", ".join(shipped_profiles())
        raise InputError(f"there is no file {name}, and the shipped profiles are {known}")
    data = read_json(name, schema.SIZE_LIMIT)
    if isinstance(data, dict) and "kernels" in data:
        return load_profile(name)
    schema.check_format(data, name, "report or profile")
    if schema.kind_of(data) is None:
        raise InputError(f'{name} is not an opshim report or profile: it has no "ops" or "kernels"')
    return Report.from_dict(data, name)
