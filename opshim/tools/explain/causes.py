"""What a message really means. Imports no torch."""

from dataclasses import dataclass

#: A backend outside torch whose messages do not give its name.
UNNAMED = "privateuse1"


@dataclass(frozen=True)
class Cause:
    name: str
    title: str
    meaning: str
    #: Whether patch() cures it.
    curable: bool = True


#: Where a log says several things of one op, the first of these is the one to explain.
CAUSES = {
    cause.name: cause
    for cause in (
        Cause(
            "old_fork",
            "the old DirectML fork",
            "This comes from pytorch-directml 1.8, an abandoned fork of torch that opshim cannot "
            "patch. Upgrade to torch-directml: `pip uninstall pytorch-directml`, then "
            "`pip install torch-directml`.",
            curable=False,
        ),
        Cause(
            "unserved",
            "opshim could not serve it",
            "This is opshim's own error, and its lines say why each route was refused. Allow more "
            "routes, or write the op as a function under `@opshim.register`.",
            curable=False,
        ),
        Cause(
            "not_loaded",
            "the backend is not loaded",
            "Every backend has this op, which only allocates memory. So the script named a device "
            "whose package was never imported, or that this build of torch lacks. `opshim doctor` "
            "shows what is installed, and `opshim.device()` loads it.",
            curable=False,
        ),
        Cause(
            "broken_fallback",
            "the fallback itself broke",
            "The backend tried to fall back to the CPU, and lacks the op that copies the result "
            "back. The gap to look at is the op named before this one.",
        ),
        Cause(
            "no_cpu_kernel",
            "no kernel, and none on the CPU to fall back to",
            "The message names the CPU, but the gap is the backend's: it has no kernel, fell back "
            "to the CPU, and found none there either.",
        ),
        Cause(
            "cpu_tensors",
            "the op does not take plain CPU tensors",
            "The op has no CPU kernel, and the list of keys shows no backend with gaps. Give it "
            "the device or the kind of tensor that the message lists.",
            curable=False,
        ),
        Cause(
            "sparse",
            "a sparse tensor",
            "The tensor is sparse, and the backend has no sparse kernel for this op. A dense "
            "kernel of the same name would not help: keep the tensor on the CPU, or make it dense.",
        ),
        Cause(
            "layout",
            "a quantized, nested or MKLDNN tensor",
            "The op has no kernel for this kind of tensor, which opshim does not cover. Make it an "
            "ordinary one first, with dequantize(), to_padded_tensor() or to_dense().",
            curable=False,
        ),
        Cause(
            "meta",
            "a tensor without data",
            "The tensor is on the meta device, so it has a shape and no values: weights that were "
            "never loaded are the usual reason. It is not a backend's gap.",
            curable=False,
        ),
        Cause(
            "library",
            "a library built without this device",
            "The op belongs to a library, and the installed build of that has no kernel for the "
            "device. The real cure is a build that matches your torch; patch() runs it on the CPU.",
        ),
        Cause(
            "view",
            "a view op cannot fall back",
            "The backend has no kernel, and its fallback cannot help: a view must share memory "
            "with its input, which a copy to the CPU does not.",
        ),
        Cause(
            "missing",
            "no kernel",
            "The backend has no kernel for the op and does not fall back, so the program stops. "
            "More gaps may wait behind this one.",
        ),
        Cause(
            "lowering",
            "not lowered to XLA",
            "XLA has no lowering for the op and runs it on the CPU, which cuts the graph in two. "
            "opshim does not patch XLA.",
            curable=False,
        ),
        Cause(
            "fallback",
            "slow, through the CPU",
            "A warning, not an error: the backend has no kernel, so each call copies its tensors "
            "to the CPU and back. Many backends warn only once, so there may be more.",
        ),
        Cause(
            "named",
            "named in the log",
            "The words around the name are none that opshim knows: they may be translated or cut "
            "short. It is taken as a missing kernel.",
        ),
        Cause(
            "derivative",
            "no gradient formula",
            "PyTorch cannot differentiate this op on any device, the CPU included. It is not a "
            "backend's gap, and opshim does not fill it.",
            curable=False,
        ),
        Cause(
            "onnx",
            "no ONNX translation",
            "The ONNX exporter cannot translate this op. It is not a backend's gap.",
            curable=False,
        ),
    )
}
#: These only read like a backend's gap.
LOOKALIKES = ("derivative", "onnx", "meta")
#: The kinds of message that have no cause of their own name.
KINDS = {"dispatcher": "missing", "unimplemented": "missing", "listed": "named"}
