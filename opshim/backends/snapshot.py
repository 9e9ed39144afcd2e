"""The profile of a backend in this process."""

from dataclasses import replace

import torch

from opshim._base.errors import InputError
from opshim.backends import live, registry
from opshim.backends.estimate import declared_kernels
from opshim.backends.profile import Profile, load_profile, shipped_profiles


def snapshot(backend: live.Backend) -> Profile:
    """The backend's kernels as they are now, with the limits and faults that opshim knows of."""
    known = backend.profile or Profile(backend.name, backend.name)
    if backend.emulated:
        return known
    release = " ".join(filter(None, (backend.name, backend.version)))
    return replace(
        known,
        version=backend.version,
        torch_version=str(torch.__version__),
        source=f"Kernels read from the dispatcher with {release} loaded.",
        estimate=False,
        kernels=backend.kernels(),
        autograd_kernels=backend.autograd_kernels(),
        fallback=backend.has_fallback(),
        faults=tuple(f for f in known.faults if f.applies_to(backend.version, torch.__version__)),
        probe={},
    )


def estimate(name: str | None) -> Profile:
    """The kernels that this torch declares for one of its own backends, which need not be here."""
    known = registry.built_in()
    if name is None or name not in known:
        raise InputError(f"--estimate needs --backend with one of {', '.join(known)}")
    version = str(torch.__version__).partition("+")[0]
    return replace(
        load_profile(name) if name in shipped_profiles() else Profile(name, name),
        version=version,
        torch_version=version,
        source=f"An estimate from the {name.upper()} entries of torch's native_functions.yaml.",
        estimate=True,
        kernels=declared_kernels(name.upper()).union(registry.spec_of(name).undeclared_kernels),
    )
