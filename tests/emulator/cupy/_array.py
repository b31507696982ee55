"""Device arrays that refuse to mix with host arrays, other devices, or unfinished work of other streams."""

import numpy as np

from cupy import cuda


class _Memory:
    def __init__(self, size):
        self.device, self._block = cuda.Device(), cuda.get_allocator()(size)
        self.written()

    def written(self, stream=None):
        self.stream = stream or cuda.get_current_stream()
        self.ticket = self.stream.enqueue()

    def check(self, stream=None):
        assert self.device.id == cuda.Device().id, "an array is used while another device is current"
        stream = stream or cuda.get_current_stream()
        settled = self.stream is stream or self.ticket <= max(
            self.stream.finished, stream.waits_for.get(self.stream, 0)
        )
        assert settled, "an array is used before the stream that wrote it was waited for"


def unwrap(value):
    if isinstance(value, ndarray):
        value.memory.check()
        return value.values
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return type(value)(map(unwrap, value)) if type(value) in (list, tuple) else value


def wrap(result, inputs=()):
    if isinstance(result, tuple):
        return tuple(wrap(part, inputs) for part in result)
    if not isinstance(result, np.ndarray | np.generic):
        return result
    result = np.asarray(result)
    for given in inputs:
        if isinstance(given, ndarray) and result is given.values:
            return given
        if isinstance(given, ndarray) and np.may_share_memory(result, given.values):
            return ndarray(result, given.memory)
    return ndarray(result, _Memory(result.nbytes))


def on_device_only(function, writes=False):
    def call(*arguments, **options):
        with np.errstate(all="ignore"):
            result = function(*unwrap(arguments), **{name: unwrap(value) for name, value in options.items()})
        if writes or function is np.copyto or "out" in options:
            options.get("out", arguments[0]).memory.written()
        return wrap(result, (*arguments, *options.values()))

    return call


class ndarray:
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, values, memory):
        self.values, self.memory, self.device = values, memory, memory.device
        self.shape, self.dtype, self.ndim, self.size = values.shape, values.dtype, values.ndim, values.size
        self.nbytes, self.flags = values.nbytes, values.flags

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __len__(self):
        return len(self.values)

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __bool__(self):
        return bool(self.get())

    @property
    def T(self):
        return ndarray(self.values.T, self.memory)

    def __getitem__(self, key):
        if isinstance(key, slice):  # a view, for which the device does nothing
            return ndarray(self.values[key], self.memory)
        return on_device_only(np.ndarray.__getitem__)(self, key)

    def _check_copy(self, host):
        assert type(host) is np.ndarray
        assert (host.dtype, host.shape) == (self.dtype, self.shape), "a copy between unlike arrays"
        assert host.flags.c_contiguous, "a copy to or from a strided array"
        assert self.flags.c_contiguous, "a copy to or from a strided array"

    def get(self, stream=None, out=None, blocking=True):
        with self.device:
            stream = stream or cuda.get_current_stream()
            self.memory.check(stream)
            snapshot = self.values.copy()
            if out is None:
                out = np.empty_like(snapshot)
            else:
                self._check_copy(out)
                out.reshape(-1).view(np.uint8)[:] = 0xFF
            stream.enqueue(lambda: np.copyto(out, snapshot))
            if blocking:
                stream.synchronize()
        return out

    def set(self, arr, stream=None):
        self._check_copy(arr)
        stream, sent = stream or cuda.get_current_stream(), arr.tobytes()
        self.memory.check(stream)
        self.values[...] = arr
        self.memory.written(stream)

        def check_untouched():
            assert arr.tobytes() == sent, "a host buffer was reused while its copy was in flight"

        stream.enqueue(check_untouched)


_OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "matmul", "and", "or", "lshift", "rshift", "pow"]
_READERS = [
    "astype",
    "clip",
    "copy",
    "max",
    "min",
    "mean",
    "ravel",
    "reshape",
    "sum",
    "view",
    "any",
    "all",
    "__neg__",
    "__invert__",
]
_READERS += [f"__{side}{name}__" for name in _OPERATORS for side in ("", "r")]
_READERS += [f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge")]
for _name in _READERS:
    setattr(ndarray, _name, on_device_only(getattr(np.ndarray, _name)))
for _name in ["__setitem__", *(f"__i{name}__" for name in _OPERATORS)]:
    setattr(ndarray, _name, on_device_only(getattr(np.ndarray, _name), writes=True))
