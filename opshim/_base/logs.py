"""Going on after an exception, with a record of it."""

import logging
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from opshim._base.errors import raise_if_signalled


def ignoring(*kinds: type[Exception]) -> AbstractContextManager[None]:
    """`contextlib.suppress`, with the traceback at debug level in the calling module's log."""
    return _ignoring(logging.getLogger(sys._getframe(1).f_globals["__name__"]), kinds)


@contextmanager
def _ignoring(log: logging.Logger, kinds: tuple[type[Exception], ...]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise_if_signalled(error)
        log.debug("Going on after %r", error, exc_info=True)
