"""opshim's version and folders, for the modules that cannot import the package above them."""

import os
from pathlib import Path

__version__ = "0.1.0"
FOLDER = Path(__file__).parent.parent


def cache_folder() -> Path:
    """What opshim keeps between runs, all safe to delete. It may be absent or not writable."""
    chosen = os.environ.get("OPSHIM_CACHE_DIR")
    if chosen:
        return Path(chosen)
    from platformdirs import user_cache_path

    return user_cache_path("opshim", appauthor=False)
