"""A CUDA device that computes on the CPU, and notes what a real one would not survive."""

import contextlib
import traceback
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
TAKE_HOST_OPERANDS = ("copy_", "index", "index_put", "index_put_", "_index_put_impl_")
STORAGES = weakref.WeakSet()  # those on the GPU. Our caches keep some from test to test


class FakeGpu(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.failed_kernels = []  # each of these stands for a device-side assert
        self.mistakes = []

    def holds(self, tensor):
        return tensor.layout == torch.strided and tensor.untyped_storage() in STORAGES

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__.partition(".")[0]
        if name == "cond":
            with self:
                return args[1 if args[0] else 2](*args[3])
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        is_here = any(map(self.holds, tensors))
        if is_here and name not in TAKE_HOST_OPERANDS:
            self._refuse_if(any(t.dim() and not self.holds(t) for t in tensors), "two devices")
        if kwargs.get("device") and kwargs["device"].type == "cuda":
            is_here, kwargs["device"] = True, CPU
        self._refuse_if(is_here and kwargs.get("generator"), "a CPU generator")
        try:
            result = func(*args, **kwargs)
        except (IndexError, RuntimeError):
            if is_here and any(t.dtype == torch.int64 or "assert" in name for t in tensors):
                self.failed_kernels.append(name)
            raise
        for tensor in tree_leaves(result) if is_here and name != "copy_" else ():
            if isinstance(tensor, torch.Tensor):
                STORAGES.add(tensor.untyped_storage())
        return result

    def _refuse_if(self, is_wrong, what):
        if is_wrong:
            self.mistakes.append(what + "".join(traceback.format_stack(limit=12)))
            raise RuntimeError(what)

    def moved(self, tensor, *args, copy=False, **kwargs):
        """In place of `Tensor.to`."""
        if args and isinstance(args[0], torch.Tensor):
            args = (args[0].device, args[0].dtype)
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None and device.type == "meta":
            return torch._C.TensorBase.to(tensor, device, dtype)
        is_here = self.holds(tensor) if device is None else device.type == "cuda"
        copy = copy or is_here != self.holds(tensor)
        result = torch._C.TensorBase.to(tensor, dtype or tensor.dtype, copy=copy)
        (STORAGES.add if is_here else STORAGES.discard)(result.untyped_storage())
        return result

    def array(self, tensor, *, force=False):
        self._refuse_if(self.holds(tensor) and not force, "numpy() on the GPU")
        return torch._C.TensorBase.numpy(tensor, force=force)


def _from_data(make):
    """These would move their result to the device before any mode sees it."""

    def made(data, *args, device=None, **kwargs):
        own = data.device if isinstance(data, torch.Tensor) else None
        default = torch.zeros(()).device  # which is the CPU within a dispatch mode
        device = device or (default if default != CPU else own) or CPU
        return make(data, *args, device=CPU, **kwargs).to(device)

    return made


@contextlib.contextmanager
def fake_gpu(is_default=False):
    """An export sees the tensors as they really are, on the CPU."""
    gpu, export = FakeGpu(), torch.onnx.export

    def export_on_cpu(*args, **kwargs):
        installed.close()
        try:
            return export(*args, **kwargs)
        finally:
            installed.enter_context(_installed(gpu, is_default))

    with contextlib.ExitStack() as installed, mock.patch("torch.onnx.export", export_on_cpu):
        yield installed.enter_context(_installed(gpu, is_default))


@contextlib.contextmanager
def _installed(gpu, is_default):
    real = torch._C.TensorBase
    members = {
        "device": property(lambda t: CUDA if gpu.holds(t) else real.device.__get__(t)),
        "is_cuda": property(gpu.holds),
        "is_cpu": property(lambda t: t.device == CPU),
        "to": lambda t, *args, **kwargs: gpu.moved(t, *args, **kwargs),
        "cpu": lambda t: gpu.moved(t, CPU),
        "cuda": lambda t, _=None: gpu.moved(t, CUDA),
        "new_tensor": lambda t, data: torch.tensor(data, dtype=t.dtype, device=t.device),
        "numpy": lambda t, **kwargs: gpu.array(t, **kwargs),
    }
    with contextlib.ExitStack() as undo:
        undo.enter_context(mock.patch("torch.cuda._lazy_init"))
        undo.enter_context(mock.patch.multiple(torch.Tensor, **members))
        makers = {name: _from_data(getattr(torch, name)) for name in ("tensor", "as_tensor")}
        undo.enter_context(mock.patch.multiple(torch, **makers))
        if is_default:
            undo.callback(torch.set_default_device, None)
            torch.set_default_device(CUDA)
        yield undo.enter_context(gpu)
