"""Estimates a built-in backend's kernel table from the op declarations that ship with torch."""

import importlib.resources

from opshim._base.errors import InputError

# torchvision registers its kernels in C++, and declares them nowhere that an install can read.
_ROI_OPS = ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")
_VISION = ("nms", "deform_conv2d", *_ROI_OPS, *(f"_{name}_backward" for name in _ROI_OPS))
TORCHVISION_KERNELS = tuple(f"torchvision::{name}" for name in _VISION)


def declared_kernels(key: str) -> frozenset[str]:
    """The ops that native_functions.yaml gives a kernel on the dispatch key."""
    try:
        import yaml
    except ImportError:
        raise InputError("an estimate needs PyYAML: pip install pyyaml") from None
    source = importlib.resources.files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    kernels, delegates = set(), {}
    for entry in yaml.load(source.read_text(encoding="utf-8"), loader):
        name = "aten::" + entry["func"].partition("(")[0]
        delegates[name] = f"aten::{entry.get('structured_delegate')}"
        if any(key in map(str.strip, keys.split(",")) for keys in entry.get("dispatch", ())):
            kernels.add(name)
    # A structured kernel is generated for the functional and in-place forms too.
    return frozenset(kernels | {name for name, out in delegates.items() if out in kernels})
