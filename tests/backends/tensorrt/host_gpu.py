"""TensorRT's execution interface without a GPU.

Parsing, building and Polygraphy's runner are real. The engine is not: it reads and writes host
memory through the pointers that the runner gives it, and the ONNX reference evaluator computes.
That checks our calls and buffers, and says nothing about TensorRT's kernels.
"""

import copy
import ctypes
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
from onnx.reference import ReferenceEvaluator

from pytest_onnxcompat import TrtBackend
from pytest_onnxcompat.backends.gpu import Gpu
from pytest_onnxcompat.backends.tensorrt import backend as trt_backend
from pytest_onnxcompat.backends.tensorrt import library as trt_library

POISON = 666.0  # an input with this value puts the "device" into an error state for good
COMPLAINT = 777.0  # with this one, the run logs an error and returns all the same
NO_ROOM = 888.0  # with this one, TensorRT logs that it cannot allocate
MOST_BYTES = 1 << 20  # that the "device" gives at once


class HostCudaRuntime:
    def __init__(self):
        self.live, self.freed, self.error = {}, [], 0

    def cudaMalloc(self, pointer, size):
        if size.value > MOST_BYTES:
            return 2  # cudaErrorMemoryAllocation
        memory = ctypes.create_string_buffer(size.value + 1)
        pointer._obj.value = ctypes.addressof(memory)
        self.live[pointer._obj.value] = memory
        return self.error

    def cudaFree(self, pointer):
        if pointer.value:
            self.freed.append(self.live.pop(pointer.value))
            ctypes.memset(pointer.value, 0xFF, len(self.freed[-1]))
        return 0

    def cudaMemcpy(self, target, source, size, *_):
        ctypes.memmove(target.value, source.value, size.value)
        return self.error

    cudaMemcpyAsync = cudaMemcpy

    def cudaStreamCreate(self, pointer):
        pointer._obj.value = 1
        return self.error

    def cudaStreamSynchronize(self, stream):
        return self.error

    def cudaStreamDestroy(self, stream):
        return 0


class Engine:
    def __init__(self, library, cuda, path, model, profile):
        self.trt, self.logger, self.cuda, self.profile = library.trt, library.logger, cuda, profile
        self.model = replace(model, plans=[])  # a real one does not hold these
        self.contexts = 0
        self.evaluator = ReferenceEvaluator(str(path))
        # In another order than the graph's, which TensorRT does not promise to keep.
        self.tensors = {t.name: t for t in reversed(model.inputs + model.outputs)}
        self.num_io_tensors = len(self.tensors)

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_mode(self, name):
        modes = self.trt.TensorIOMode
        return modes.INPUT if self.tensors[name].is_network_input else modes.OUTPUT

    def get_tensor_shape(self, name):
        return tuple(self.tensors[name].shape)

    def get_tensor_dtype(self, name):
        return self.tensors[name].dtype

    def get_tensor_format(self, name, profile=0):
        return self.trt.TensorFormat.LINEAR

    def is_shape_inference_io(self, name):
        return self.tensors[name].is_shape_tensor

    def create_runtime_config(self):
        return mock.Mock(spec_set=self.trt.IRuntimeConfig)

    def create_execution_context(self, config):
        strategy = config.dynamic_shapes_kernel_specialization_strategy
        assert strategy == self.trt.DynamicShapesKernelSpecializationStrategy.EAGER
        self.contexts += 1
        assert self.contexts == 1, "what the first context had compiled is lost"
        return Context(self)


class Context:
    active_optimization_profile = 0

    def __init__(self, engine):
        self.engine = engine
        self.shapes = {t.name: tuple(t.shape) for t in engine.model.inputs}
        self.addresses, self.allocators, self.shape_values = {}, {}, {}
        self.get_tensor_shape = self.shapes.get
        self.get_tensor_address = self.addresses.get

    def set_input_shape(self, name, shape):
        self.shapes[name] = tuple(shape)
        return self._is_in_profile(name, shape)

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        self.shape_values.pop(name, None)
        return bool(address)

    def set_output_allocator(self, name, allocator):
        self.allocators[name] = allocator
        return True

    def execute_async_v3(self, stream):
        engine, feed = self.engine, {}
        for tensor in engine.model.inputs:
            dtype, shape = np.dtype(trt_backend._dtype(tensor)), self.shapes[tensor.name]
            address = self.addresses[tensor.name]
            assert (address in engine.cuda.live) != tensor.is_shape_tensor, "wrong side of the bus"
            data = ctypes.string_at(address, dtype.itemsize * int(np.prod(shape)))
            if tensor.is_shape_tensor:  # the worst case: read once for each address that is set
                data = self.shape_values.setdefault(tensor.name, data)
            array = feed[engine.model.graph_name(tensor)] = np.frombuffer(data, dtype).reshape(
                shape
            )
            if tensor.is_shape_tensor and not self._is_in_profile(tensor.name, array.ravel()):
                return False
            if (array.astype(float) == POISON).any():
                engine.cuda.error = 700
                return False
            if (array.astype(float) == NO_ROOM).any():
                message = "[executionContext.cpp::ExecutionContext::436] Error Code 2: OutOfMemory"
                engine.logger.log(engine.trt.ILogger.Severity.ERROR, message)
                return False
            if (array.astype(float) == COMPLAINT).any():
                engine.logger.log(engine.trt.ILogger.Severity.ERROR, "a kernel did not launch")
        for tensor in engine.model.outputs:
            [result] = engine.evaluator.run([tensor.name], feed)
            data = np.asarray(result, trt_backend._dtype(tensor)).tobytes()
            allocator = self.allocators[tensor.name]
            try:
                address = allocator.reallocate_output(tensor.name, 0, max(len(data), 1), 256)
            except Exception:  # no exception of a callback passes through TensorRT
                return False
            ctypes.memmove(address, data, len(data))
            allocator.notify_shape(tensor.name, np.shape(result))
        return True

    def _is_in_profile(self, name, values):
        least, _, most = self.engine.profile[name]
        return all(low <= n <= high for low, n, high in zip(least, values, most, strict=True))


@dataclass(frozen=True, kw_only=True)
class HostTrt(TrtBackend):
    capability: str = "8.9"
    most_elements: int = 1 << 40  # of a profile that can be built
    build_error: str | None = None  # what every build logs, before it fails

    def start(self):
        gpu = Gpu("Host memory", self.capability, 13000, None)
        mock.patch.object(trt_library, "claim_gpu", return_value=gpu).start()
        mock.patch.object(trt_library, "CLASSIC", "no_such_module").start()
        mock.patch.object(trt_library, "_check_can_execute").start()
        runtime = super().start()
        from polygraphy import cuda

        cuda.wrapper().handle = HostCudaRuntime()
        trt = self._library().trt
        trt.ICudaEngine, trt.IExecutionContext = Engine, Context
        trt.Runtime = lambda logger: mock.Mock(deserialize_cuda_engine=copy.copy)
        target = getattr(trt.ComputeCapability, f"SM{self.capability.replace('.', '')}", None)
        trt.ComputeCapability = mock.Mock(CURRENT=target)
        return runtime

    def load(self, path):
        from polygraphy import cuda

        assert not cuda.wrapper().handle.live, "the last model's device memory was leaked"
        model = super().load(path)
        model.path = path
        return model

    def _build(self, library, model, profile):
        from polygraphy import cuda

        if any(np.prod(most) > self.most_elements for *_, most in profile.values()):
            raise library.failure(f"too large: {profile}")
        if self.build_error:
            library.logger.log(library.trt.ILogger.Severity.ERROR, self.build_error)
            raise library.failure("the build failed")
        assert super()._build(library, model, profile).nbytes
        return Engine(library, cuda.wrapper().handle, model.path, model, profile)
