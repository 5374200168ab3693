"""norm_kernels.h in ctypes. It imports nothing else, so that a child process starts quickly."""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_int64, c_void_p

OK, INVALID_ARGUMENT, NOT_BUILT, DRIVER_ERROR = range(4)
TYPES = [
    *("float32", "float16", "bfloat16", "int8", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"),
    *("float8_e5m2fnuz", "float4_e2m1fn", "float8_e8m0fnu", "bool", "int16", "int32", "int64"),
]
RMSNORM, LAYERNORM, F16, BF16, I8, E4M3, PRE_ADD, DYNAMIC, SMOOTH = 0, 1, 1, 2, 3, 4, 1, 1, 2
_POINTERS = ("x", "residual", "weight", "bias", "smooth", "y", "sum", "scale", "mean", "rstd")


class Args(ctypes.Structure):
    _fields_ = (
        *(("rows", c_int64), ("columns", c_int64), ("epsilon", c_float)),
        *((name, c_void_p) for name in _POINTERS),
        *((f"{name}_stride", c_int64) for name in ("x", "residual", "y", "sum")),
    )


class Tensor(ctypes.Structure):
    _fields_ = (
        *(("data", c_void_p), ("type", c_int), ("rank", c_int)),
        *(("sizes", POINTER(c_int64)), ("strides", POINTER(c_int64))),
    )


def tensor(address, dtype, sizes, strides):
    array = c_int64 * len(sizes)
    return Tensor(address, TYPES.index(dtype), len(sizes), array(*sizes), array(*strides))


class Library:
    """A call gives its status, and then the kernel that ran or the error."""

    def __init__(self, path):
        self.c = ctypes.CDLL(str(path))
        self.c.norm_last_error.restype = c_char_p
        self.c.norm_last_kernel.restype = POINTER(c_char_p)

    def forward(self, traits, stream=None, **args):
        packed = dict.fromkeys(("x_stride", "residual_stride", "y_stride", "sum_stride"), args["columns"])
        args = Args(**{"epsilon": 1e-6, **packed, **args})
        return self._outcome(self.c.norm_forward((c_int * 5)(*traits), byref(args), c_void_p(stream)))

    def launch(self, name, inputs, outputs, stream=None):
        arrays = [part for group in (inputs, outputs) for part in ((Tensor * len(group))(*group), len(group))]
        return self._outcome(self.c.norm_launch(name.encode(), *arrays, c_void_p(stream)))

    def _outcome(self, status):
        kernel, error = self.c.norm_last_kernel(), self.c.norm_last_error().decode()
        assert bool(status) == bool(error)
        return status, error or (kernel[0].decode() if kernel else None)
