"""A stand-in for pytorch_dlprim: a data pointer is a `cl_mem`, in a context and queue of its own.

Its only arithmetic is `add_`, which waits behind an event, so that a kernel of opshim's that did
not wait for this queue would read old values.
"""

import numpy
import pyopencl as cl
import torch

from opshim._torch.dispatcher import Kernels
from opshim.devices import skeleton

context = cl.create_some_context(interactive=False)
queue = cl.CommandQueue(context)
source = "__kernel void add(__global float* x, float y) { x[get_global_id(0)] += y; }"
add = cl.Kernel(cl.Program(context, source).build(), "add")
gates = []
copies = []


class Block:
    def __init__(self, nbytes):
        self.buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE, max(nbytes, 1))
        self.pointer = self.buffer.int_ptr


class Module(skeleton.DeviceModule):
    def synchronize(self, device=None):
        while gates:
            gates.pop().set_status(cl.command_execution_status.COMPLETE)
        queue.finish()


def _read(tensor):
    """The whole buffer on the host, and the tensor's part of it."""
    storage = tensor.untyped_storage()
    image = torch.empty(storage.nbytes(), dtype=torch.uint8)
    cl.enqueue_copy(queue, image.numpy(), storage.block.buffer)
    place = tensor.shape, tensor.stride(), tensor.storage_offset()
    return image, image.view(tensor.dtype).as_strided(*place)


class Memory:
    allocate = Block

    def copy(self, target, source):
        module.synchronize()
        there = source if target.is_cpu else target
        if source.is_cpu or target.is_cpu:
            copies.append(there.nbytes)
        buffer = there.untyped_storage().block.buffer
        image, view = _read(there)
        if target.is_cpu:
            target.copy_(view)
        else:
            view.copy_(source if source.is_cpu else _read(source)[1])
            cl.enqueue_copy(queue, buffer, image.numpy())


def add_(x, number):
    gates.append(cl.UserEvent(context))
    buffer = x.untyped_storage().block.buffer
    add(queue, (x.numel(),), None, buffer, numpy.float32(number), wait_for=gates[-1:])
    return x


module = Module("torch.ocl")
tensors = skeleton.claim("ocl", Memory, module)
kernels = Kernels()
for name, kernel in {**tensors.kernels(), "aten::add_.Tensor": add_}.items():
    kernels.register(name, "PrivateUse1", kernel)
device = tensors.device
