"""Software models of the makers' matrix instructions, which any OpenCL device can run."""

from dataclasses import replace
from pathlib import Path

from opshim.impls.opencl.products import makers

_HERE = Path(__file__).parent
PROBE = str(_HERE / "probe.cl")
_MODELS = {"ptx.cl": "ptx.cl", "amd.cl": "wmma.cl", "intel.cl": "matrix_mad.cl"}


def modelled(units: makers.Units, **changes) -> makers.Units:
    """These units, with the model in place of the instructions and nothing else replaced."""
    models = (str(_HERE / name) for name in ("team.cl", _MODELS[units.files[0]]))
    own = (name for name in units.files if name != "ptx.cl")
    macros = {name: value for name, value in units.macros.items() if name != "BUILD_OPTIONS"}
    return replace(units, files=(*models, *own), macros=macros | {"MODELLED": 1}, **changes)
