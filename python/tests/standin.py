"""Arrays in the memory of the stand-in CUDA driver, whose streams run only when something waits for them."""

import contextlib
import copy
import ctypes
from ctypes import byref, c_size_t, c_uint64, c_void_p
from types import SimpleNamespace

import numpy as np


class Driver:
    def __init__(self, library):
        self.library, self.stream = library, 0
        self.context = c_void_p()
        self.call("cuDevicePrimaryCtxRetain", byref(self.context), 0)

    def call(self, name, *arguments):
        """Calls the driver in the primary context, and leaves the thread with none."""
        self.library.cuCtxSetCurrent(self.context)
        result = getattr(self.library, name)(*(c_uint64(a) if isinstance(a, int) else a for a in arguments))
        self.library.cuCtxSetCurrent(None)
        assert result == 0, f"{name} gave {result}"

    def create(self, name, *arguments):
        handle = c_uint64()
        self.call(name, byref(handle), *arguments)
        return handle.value

    @contextlib.contextmanager
    def side_stream(self):
        self.stream = self.create("cuStreamCreate", 1)
        try:
            yield
        finally:
            self.call("cuStreamDestroy_v2", self.stream)
            self.stream = 0

    def marker(self):
        """A byte that turns from 0 to 1 once the current stream has run."""
        pinned = self.create("cuMemHostAlloc", 1, 0)
        byte = ctypes.c_uint8.from_address(pinned)
        byte.value = 0
        one = Device(self, np.ones(1, np.uint8))
        self.call("cuMemcpyDtoHAsync_v2", pinned, one.data.ptr, 1, self.stream)
        return byte


def open_driver():
    """The stand-in driver, or None if that is not what is loaded."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    name = ctypes.create_string_buffer(64)
    library.cuDeviceGetName(name, 64, 0)
    return Driver(library) if name.value.startswith(b"stand-in") else None


class _Memory:
    """An allocation, which numpy can describe though never read. It is freed in its stream's order."""

    def __init__(self, driver, size):
        self.driver, self.size = driver, size
        self.address = driver.create("cuMemAlloc_v2", c_size_t(max(size, 1)))
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (self.address, False)}

    def __del__(self):
        self.driver.call("cuMemFreeAsync", self.address, self.driver.stream)


class Device:
    """A DLPack producer on the GPU. Its values arrive only when the current stream runs."""

    def __init__(self, driver, values, view=lambda array: array, upload=True):
        values = np.ascontiguousarray(values)
        self.driver, self.memory = driver, _Memory(driver, values.nbytes)
        self.show(view(np.asarray(self.memory).view(values.dtype).reshape(values.shape)))
        if upload and values.size:
            driver.call("cuMemcpyHtoDAsync_v2", self.memory.address, values.ctypes.data, values.nbytes, driver.stream)

    def show(self, view):
        self.view, self.data = view, SimpleNamespace(ptr=view.ctypes.data)
        self.shape, self.strides, self.dtype, self.ndim = view.shape, view.strides, view.dtype, view.ndim

    def get(self):
        host = np.empty(self.memory.size, np.uint8)
        if not host.size:
            return np.empty(self.shape, self.dtype)
        self.driver.call("cuMemcpyDtoHAsync_v2", host.ctypes.data, self.memory.address, host.size, self.driver.stream)
        return np.ndarray(self.shape, self.dtype, host, self.data.ptr - self.memory.address, self.strides)

    def tolist(self):
        return self.get().tolist()

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        event = self.driver.create("cuEventCreate", 2)
        self.driver.call("cuEventRecord", event, self.driver.stream)
        self.driver.call("cuStreamWaitEvent", stream, event, 0)
        self.driver.call("cuEventDestroy_v2", event)
        # numpy's capsule of the view, with the device type, which follows the data pointer, set to CUDA.
        capsule = self.view.__dlpack__()
        pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        ctypes.c_int32.from_address(pointer(capsule, b"dltensor") + 8).value = 2
        return capsule


def imitate_cupy(driver):
    """The part of CuPy that the package uses: an allocator and a current stream."""

    class Ordinal(contextlib.nullcontext):
        id = 0

    class Array(Device):
        device = Ordinal()

        def __getitem__(self, index):
            part = copy.copy(self)
            part.show(self.view[index])
            return part

        def copy(self, order):
            return Array(driver, self.get())

    return SimpleNamespace(
        ndarray=Array,
        asarray=lambda values: Array(driver, values),
        empty=lambda shape, dtype: Array(driver, np.empty(shape, dtype), upload=False),
        cuda=SimpleNamespace(get_current_stream=lambda: SimpleNamespace(ptr=driver.stream)),
    )
