"""Whether a backend has an op, and the route that opshim would take where it has not."""

from dataclasses import dataclass
from functools import cache

from opshim._torch.ops import Op
from opshim.backends import live
from opshim.backends.faults import rules_for
from opshim.backends.profile import Fault, Profile
from opshim.impls.variants import functional_of
from opshim.report.schema import own_route
from opshim.routing.routes import ROUTES


@dataclass(frozen=True)
class OpForecast:
    op: str
    #: `native`, `missing`, `composite` (torch builds it from other ops), `failed` or `wrong`.
    status: str
    route: str
    #: The op whose kernel does the work, such as `add.out` for `add.Tensor`.
    kernel: str
    faults: tuple[Fault, ...] = ()


@cache
def _without_kernels() -> live.Backend:
    # No backend registers on this key, so what it lacks is what every backend must bring.
    return live.Backend("", "", "PrivateUse3")


def needs_kernel(op: Op) -> bool:
    """False for an op that torch builds from others on any backend."""
    return _without_kernels().is_missing(op) or op.name() in live.FOUNDATIONS


class Forecast:
    """A backend as its profile describes it, but for the kernels in `without`."""

    def __init__(self, profile: Profile, without: frozenset[str] = frozenset()) -> None:
        self.profile = profile
        self._faults = rules_for(profile.faults, profile.version)
        on_the_cpu = {
            op.name()
            for op, faults in self._faults.items()
            if any(fault.status == "missing" and not fault.condition for fault in faults)
        }
        self._kernels = (profile.kernels | profile.autograd_kernels) - without - on_the_cpu

    def has(self, name: str) -> bool:
        return name in self._kernels

    def of(self, op: Op) -> OpForecast:
        kernel = op if self.has(op.name()) else live.delegate_of(op) or op
        names = op.name(), kernel.name()
        if faults := tuple(self._faults.get(kernel, ())):
            status = "wrong" if any(fault.status == "wrong" for fault in faults) else "failed"
            if not self._lacks(kernel):
                return OpForecast(names[0], status, self.route(kernel, faults), names[1], faults)
        if self.has(kernel.name()):
            return OpForecast(names[0], "native", own_route(self.profile.backend), names[1])
        if not needs_kernel(kernel):
            return OpForecast(names[0], "composite", "", names[1])
        return OpForecast(names[0], "missing", self.route(kernel), names[1])

    def route(self, op: Op, faults: tuple[Fault, ...] = ()) -> str:
        """The first route that would serve `op` if the backend could not."""
        avoided = {route for fault in faults for route in fault.avoid}
        open_routes = (route for route in ROUTES if route.name not in avoided)
        return next((route.name for route in open_routes if route.would_serve(op, self)), "none")

    needs_kernel = staticmethod(needs_kernel)

    def _lacks(self, op: Op) -> bool:
        return not self.has(op.name()) and needs_kernel(op)

    def has_other_form(self, op: Op) -> bool:
        """Whether an in-place or `out=` op can be had from the backend's functional kernel."""
        functional = functional_of(op)
        if functional is None or functional in self._faults:
            return False
        kernel = functional if self.has(functional.name()) else live.delegate_of(functional)
        kernel = kernel or functional
        return kernel is not op and self.has(kernel.name())

    def leaves_device(self, op: Op) -> bool:
        if not self._lacks(op) or self.has_other_form(op):
            return False
        return not any(route.has_kernel(op, self) for route in ROUTES)
