"""Generates and builds small libraries, without CMake."""

import subprocess
from pathlib import Path

from aot_binding import tensor

from norm_mlir.tools import norm_gen

STRICT = ["-std=c11", "-Wall", "-Wextra", "-Werror"]


def listed(folder):
    return list(map(Path, (folder / "norm_blobs.txt").read_text().splitlines()))


def build_library(folder, *flags, ir=None):
    if ir is not None:
        (folder / "model.mlir").write_text(ir)
        flags = [*flags, str(folder / "model.mlir")]
    assert norm_gen.main(["-l", "-g", "-j1", f"-w={folder}", *flags]) == 0
    sources = [path for path in listed(folder) if path.suffix in (".c", ".o")]
    library = folder / "libnorm_kernels.so"
    command = ["cc", *STRICT, "-shared", "-fPIC", "-I", folder, *sources, "-pthread", "-ldl", "-lm"]
    subprocess.run([*command, "-o", library], check=True)
    return library


def as_tensor(array):
    dtype = array.dtype.name.replace("uint8", "float4_e2m1fn")
    return tensor(array.ctypes.data, dtype, array.shape, [step // array.itemsize for step in array.strides])


def register_dump(gpus, dump):
    """Gives the stand-in HIP library the assembly of each kernel in a dump folder."""
    for binary in dump.glob("*/*.hsaco"):
        gpus.register(binary.read_bytes(), binary.with_suffix(".amdgcn").read_text())
