"""What the probes found, and what to do about it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from opshim.backends import registry
from opshim.backends.profile import load_profile, shipped_profiles
from opshim.report.document import Block, Document, Facts, Heading, Paragraph
from opshim.report.output import Renderable
from opshim.report.text import count, size


@dataclass
class Diagnosis(Renderable):
    facts: dict[str, Any]

    @property
    def usable(self) -> list[str]:
        """The names that `--backend` and `opshim.device` take on this machine."""
        names = [backend["name"] for backend in self.facts["backends"] if "problem" not in backend]
        if self.facts["torch"].get("embeds"):
            names += [f"opencl:{n}" for n in range(len(self.facts["opencl"]["devices"]))]
        return names

    @property
    def _broken(self) -> list[dict[str, Any]]:
        return [backend for backend in self._installed if _is_broken(backend)]

    @property
    def _installed(self) -> list[dict[str, Any]]:
        return [backend for backend in self.facts["backends"] if not self._lacks_gpu(backend)]

    def _maker(self, backend: dict[str, Any]) -> str:
        # A build for ROCm calls its devices cuda.
        is_rocm = backend["name"] == "cuda" and "rocm" in self.facts["torch"]["version"]
        return "AMD" if is_rocm else registry.spec_of(backend["name"]).maker

    def _lacks_gpu(self, backend: dict[str, Any]) -> bool:
        """Whether it only came with torch, for a make of GPU of which there is no sign here.

        On Linux `pip install torch` brings CUDA to everyone. That is nothing to repair.
        """
        maker = self._maker(backend).lower()
        gpus = [device for device in self.facts["opencl"]["devices"] if device["kind"] == "GPU"]
        seen = any(maker in f"{gpu['name']} {gpu['platform']}".lower() for gpu in gpus)
        return bool(maker) and _is_broken(backend) and not seen

    def _state(self, backend: dict[str, Any]) -> str:
        if self._lacks_gpu(backend):
            return f"not used: it is for {self._maker(backend)} GPUs, and none was found"
        return _backend(backend)

    @property
    def _slow(self) -> list[str]:
        """What ran past the time limit, and so is not known to work or to be broken."""
        parts = {backend["name"]: backend for backend in self.facts["backends"]}
        parts |= {"torch": self.facts["torch"], "OpenCL": self.facts["opencl"]}
        return [name for name, part in parts.items() if part.get("timed_out")]

    def to_dict(self) -> dict[str, Any]:
        return self.facts | {"usable": self.usable, "advice": list(self._advice())}

    def document(self) -> Document:
        facts = self.facts
        torch, opencl = facts["torch"], facts["opencl"]
        versions = [
            ("opshim", facts["opshim"]),
            ("torch", torch["version"] or "not installed"),
            ("pyopencl", opencl["pyopencl"] or "not installed"),
            ("python", facts["python"]),
            ("platform", facts["platform"]),
        ]
        blocks: list[Block] = [self._verdict(), Facts(versions), Heading("Backends")]
        backends = [(backend["name"], self._state(backend)) for backend in facts["backends"]]
        if torch.get("embeds"):
            backends.append(("emulated", ", ".join(shipped_profiles())))
        nothing = "Not known." if "torch" in self._slow else "None."
        blocks += [Facts(backends) if backends else Paragraph(nothing), Heading("OpenCL devices")]
        devices = [(f"opencl:{n}", _device(device)) for n, device in enumerate(opencl["devices"])]
        nothing = "Not known" if "OpenCL" in self._slow else "None"
        nothing += f": {opencl['problem']}" if "problem" in opencl else "."
        blocks.append(Facts(devices) if devices else Paragraph(nothing))
        if advice := list(self._advice()):
            blocks += [
                Heading("What to do"),
                Facts([(f"{n}.", a) for n, a in enumerate(advice, 1)]),
            ]
        if patches := facts.get("patches"):
            blocks.append(Heading(f"Changes to torch for {patches.get('device', 'a device')}"))
            rows = [(by, ", ".join(names)) for by, names in patches.get("changes", {}).items()]
            blocks.append(Facts(rows) if rows else Paragraph(f"Not known: {patches['problem']}"))
        return Document("opshim doctor", blocks)

    def _verdict(self) -> Paragraph:
        if _is_broken(torch := self.facts["torch"]):
            return Paragraph(f"torch does not load: {torch['problem']}", "bad")
        groups = {
            "Ready to use": self.usable,
            "Installed but not working": [b["name"] for b in self._broken],
            "No answer in time": self._slow,
        }
        parts = [f"{title}: {', '.join(names)}." for title, names in groups.items() if names]
        if not self.usable and not self._slow:
            parts.insert(0, "No device to use.")
        return Paragraph(" ".join(parts), "good" if self.usable and len(parts) == 1 else "warn")

    def _advice(self) -> Iterator[str]:
        torch = self.facts["torch"]
        if self._slow:
            yield (
                f"{' and '.join(self._slow)} may only be slow to start, as on a first run or a "
                "busy machine. Run `opshim doctor` again, with a longer --timeout."
            )
        if _is_broken(torch):
            yield "Install torch again: `pip install --force-reinstall torch`."
        if "problem" in torch:
            return
        for backend in self._broken:
            yield from _repair(backend, torch["version"], self._maker(backend))
        has_backend = len(self._broken) < len(self._installed)
        if not has_backend:
            yield from self._getting_a_device()
        if not torch["embeds"]:
            yield (
                f"torch {torch['version']} is too old for --emulate and for the opencl device. "
                "They work with torch 2.11 or later; patch() itself works here."
            )
        elif not has_backend:
            yield "With no device, `opshim audit model.py --emulate directml` still finds the gaps."

    def _getting_a_device(self) -> Iterator[str]:
        system, opencl = self.facts["platform"].lower(), self.facts["opencl"]
        installed = {backend["name"] for backend in self.facts["backends"]}
        for name, spec in registry.specs().items():
            if name not in installed and any(word in system for word in spec.systems):
                yield spec.install_advice
        if not self.facts["torch"]["embeds"] or "OpenCL" in self._slow:
            return
        if not opencl["pyopencl"]:
            yield "For the opencl device: `pip install pyopencl`."
        elif not any(device["kind"] == "GPU" for device in opencl["devices"]):
            text = "To use a GPU through OpenCL, install its maker's driver."
            if "linux" in system and not opencl["devices"]:
                text += " To try OpenCL on the CPU: `pip install pyopencl[pocl]`."
            yield text
        else:
            yield "Train on your GPU through OpenCL: `opshim run --backend opencl train.py`."


def _is_broken(part: dict[str, Any]) -> bool:
    return "problem" in part and not part.get("timed_out")


def _repair(backend: dict[str, Any], torch_version: str, maker: str) -> Iterator[str]:
    name, package = backend["name"], backend["package"]
    if package == "torch":
        yield f"This torch was built for {maker} GPUs, and cannot use yours: update its driver."
        return
    known = load_profile(name) if name in shipped_profiles() else None
    text = f"{package} needs {registry.spec_of(name).needs}, and the torch it was built for"
    if known and known.torch_version != torch_version.partition("+")[0]:
        text += f": {known.version} works with torch {known.torch_version}, and this is "
        text += torch_version
    yield f"{text}. If you do not use it: `pip uninstall {package}`."
    if backend["loads_with_torch"]:
        yield f"`import torch` loads {package}. Set TORCH_DEVICE_BACKEND_AUTOLOAD=0 to stop that."


def _backend(backend: dict[str, Any]) -> str:
    package = f"{backend['package']} {backend['version']}".strip()
    if "problem" in backend:
        state = "does not work" if _is_broken(backend) else "was not checked"
        return f"{package} {state}: {backend['problem']}"
    parts = [package, count(backend["kernels"], "kernel"), backend["device"]]
    return ", ".join(filter(None, parts))


def _device(device: dict[str, Any]) -> str:
    parts = [device["name"], device["kind"], size(device["memory"])]
    parts += ["float64" if device["float64"] else "no float64"]
    return ", ".join([*parts, f"{device['platform']} {device['driver']}"])
