"""The folder for what opshim keeps between runs. All of it is safe to delete."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """It may not exist yet, and may not be writable."""
    chosen = os.environ.get("OPSHIM_CACHE_DIR")
    if chosen:
        return Path(chosen)
    from platformdirs import user_cache_path

    return user_cache_path("opshim", appauthor=False)
