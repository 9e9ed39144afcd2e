"""opshim's version and folder, for the modules that cannot import the package above them."""

from pathlib import Path

__version__ = "0.1.0"
FOLDER = Path(__file__).parent.parent
