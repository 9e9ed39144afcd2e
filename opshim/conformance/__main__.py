"""`python -m opshim.conformance` is another way to say `opshim opinfo`."""

import sys
from collections.abc import Sequence

from opshim import cli


def main(argv: Sequence[str] | None = None) -> int:
    return cli.main(["opinfo", *(sys.argv[1:] if argv is None else argv)])


if __name__ == "__main__":
    sys.exit(main())
