"""The exceptions that opshim raises, under the name that released programs import them by."""

from opshim._base.errors import *  # noqa: F403
