"""Random generators on the host's side of a call."""

from typing import Any

import torch

# `torch.Generator` itself may have been replaced by now.
_Generator = type(torch.default_generator)


class HostGenerator(_Generator):  # type: ignore[misc,valid-type]
    """A CPU generator that stands for a device's, and names that device."""

    _device = torch.device("cpu")

    @classmethod
    def standing_for(cls, device: torch.device) -> "HostGenerator":
        generator = cls()
        generator._device = device
        return generator

    @property
    def device(self) -> torch.device:
        return self._device

    def __reduce__(self) -> Any:
        plain = _Generator()
        plain.set_state(self.get_state())
        return plain.__reduce__()

    def __deepcopy__(self, memo: Any) -> "HostGenerator":
        return self.standing_for(self._device).set_state(self.get_state())
