"""`opshim explain`: from a pasted error or a log to the ops that it names, and their cure.

A log is cleaned to plain ASCII, scanned for messages, and only then are its names looked up, which
is the first step that needs torch.
"""

from typing import BinaryIO

from opshim.tools.explain.cleaning import cleaned
from opshim.tools.explain.explanation import Explanation
from opshim.tools.explain.scanning import scan


def explain(file: BinaryIO, name: str = "the log", backend: str = "") -> Explanation:
    """`backend` is the one that wrote the log, for the messages that do not say."""
    found = scan(cleaned(file, name))
    if not found.sightings:
        return Explanation(found, [], backend)
    from opshim.tools.explain.findings import findings_in

    return Explanation(found, findings_in(found, backend), backend)
