"""torch's OpInfo database: every public op, with sample inputs. Importing it takes seconds."""

import functools
import warnings
from typing import Any

from torch.utils._pytree import tree_leaves, tree_map

from opshim._base.errors import InputError
from opshim._base.patches import PERMANENT, replace

__all__ = ["Entry", "database", "tree_leaves", "tree_map"]

Entry = Any  # torch.testing._internal.opinfo.core.OpInfo


@functools.cache
def database() -> dict[str, Entry]:
    """The entries by their full name, such as "nn.functional.pad.reflect"."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            from torch.testing._internal import common_methods_invocations as module
    except ImportError as error:
        raise InputError(
            f"torch's op samples need the package {error.name}: pip install 'opshim[probe]'"
        ) from error
    # This wrapper reseeds and then restores the generator, which hides whether an op drew from it.
    replace(PERMANENT, module, "wrapper_set_seed", lambda op, *args, **kwargs: op(*args, **kwargs))
    return {
        ".".join(filter(None, (entry.name, entry.variant_test_name))): entry
        for entry in module.op_db
    }
