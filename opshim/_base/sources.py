"""Telling the user's own source files from those of libraries and of Python."""

import os
import re
import sysconfig

_PACKAGES = re.compile(r"[\\/](?:site|dist)-packages[\\/]")


def within_packages(path: str) -> str:
    """An installed library's path without the folder that it is installed in. Any other whole."""
    return _PACKAGES.split(path)[-1]


def is_installed(path: str) -> bool:
    return _PACKAGES.search(path) is not None


def is_standard(path: str) -> bool:
    """Whether it belongs to Python's standard library."""
    folder = os.path.normcase(sysconfig.get_path("stdlib")) + os.sep
    return os.path.normcase(path).startswith(folder) and not is_installed(path)
