"""The short path that repeats a launch: on the CPU's threads, and on a mock of a GPU driver."""

import ctypes
import re
import struct
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from norm_mlir import NormError, compile
from norm_mlir._measure.variants import VARIANTS
from norm_mlir.dialect.types import F32
from norm_mlir.lowering.abi import Argument, Geometry
from norm_mlir.runtime.arrays import HOST, Place
from norm_mlir.runtime.devices.cuda import CUDA
from norm_mlir.runtime.devices.gpu import GPULaunch
from norm_mlir.runtime.executable import record_launches
from norm_mlir.runtime.function import CompiledFunction, graph_of
from norm_mlir.runtime.planning import PlannedLaunch
from norm_mlir.torch import rms_norm
from norm_mlir.torch._execution import replay

KERNEL, STREAM, STRIDE = 7 << 40, 9 << 40, 5 << 40  # None of them survives a cut to 32 bits.
LAUNCH = ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.c_void_p,
    *[ctypes.c_uint] * 7,
    ctypes.c_void_p,
    ctypes.POINTER(ctypes.POINTER(ctypes.c_int64)),
    ctypes.c_void_p,
)


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimpleNamespace(calls=[], status=0, current=1)

    @LAUNCH
    def launch(*arguments):
        gpu.calls.append(
            (*arguments[:9], [arguments[9][position][0] for position in range(4)], arguments[10])
        )
        return gpu.status

    gpu.callback, untyped = launch, ctypes.cast(launch, ctypes.CFUNCTYPE(ctypes.c_int))
    untyped.argtypes = None
    allocators = SimpleNamespace(_empty_strided_cpu=None, _empty_strided_cuda=None)
    monkeypatch.setattr(replay, "_allocators", allocators)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: gpu.current, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: STREAM + device, raising=False)
    driver = object.__new__(CUDA)
    driver.library = {"cuLaunchKernel": untyped}
    interface = SimpleNamespace(arguments=list(map(Argument, ("input", "output", "rows", "input_stride"))))
    executable = SimpleNamespace(interface=interface, driver=driver, function={1: KERNEL}.get)
    planned = PlannedLaunch(9, Geometry((3, 5, 2), (256, 1, 1), 96, ()), (0, 0), (9, STRIDE))
    bound, place = GPULaunch(executable, planned, 1), Place(CUDA.vendor, 1)
    gpu.replay = replay.Replay(bound, place, [0, 1], [torch.empty(9, 64)], [torch.empty(9, 64)])
    return gpu


def test_each_launch_gets_its_own_addresses(gpu):
    for _ in range(2):
        x, y = torch.empty(9, 64), torch.empty(9, 64)
        assert gpu.replay([x], [y])[0] is y
        values = [x.data_ptr(), y.data_ptr(), 9, STRIDE]
        assert gpu.calls[-1] == (KERNEL, 3, 5, 2, 256, 1, 1, 96, STREAM + 1, values, None)


def test_another_current_device_or_a_failure_is_left_to_the_general_path(gpu):
    x = torch.empty(9, 64)
    gpu.current = 0
    assert gpu.replay([x], [x]) is None
    assert not gpu.calls
    gpu.current, gpu.status = 1, 201
    assert gpu.replay([x], [x]) is None
    assert len(gpu.calls) == 1


def test_launch_attributes_reach_cuda_in_the_layout_of_its_header():
    driver = object.__new__(CUDA)
    driver.library = {"cuLaunchKernelEx": "extended"}
    geometry = Geometry((3, 5, 2), (32, 4, 1), 96, ("programmatic_dependent_launch",))
    function, (config, *others), stream = driver.bind_launch("kernel", geometry, "parameters")
    stream.value = STREAM
    assert (function, others) == ("extended", ["kernel", "parameters", None])
    *fields, attribute, count = struct.unpack_from("7I2PI", config.contents)
    assert (fields, count) == ([3, 5, 2, 32, 4, 1, 96, STREAM], 1)
    assert struct.unpack("i4xi60x", ctypes.string_at(attribute, 72)) == (6, 1)


def test_a_call_on_several_threads_is_repeated_on_other_tensors(monkeypatch):
    monkeypatch.setenv("NORM_NUM_THREADS", "3")
    first, second, weight = torch.randn(100, 2056), torch.randn(100, 2056), torch.randn(2056)
    expected = rms_norm(first, weight, 0.25)
    second.copy_(first.flip(0))
    monkeypatch.setattr(CompiledFunction, "__call__", None)
    for _ in range(2):
        with record_launches() as launches:
            assert torch.equal(rms_norm(second, weight, 0.25), expected.flip(0))
        assert [launch.rows for launch in launches] == [34, 34, 32]
    assert launches[1].arguments[0] == second[34].data_ptr()


def test_a_repeated_call_refuses_results_that_share_their_memory():
    x, y, total = torch.ones(3, 6, 64)
    rms_norm(x, None, 1e-6, residual=x, out=(y, total))
    with pytest.raises(NormError, match=r"out\[1\] shares its memory with out\[0\]"):
        rms_norm(x, None, 1e-6, residual=x, out=(y, y))


@pytest.mark.parametrize("rows", [3, 600])
def test_both_launches_of_a_backward_pass_are_repeated(monkeypatch, rows):
    monkeypatch.setenv("NORM_NUM_THREADS", "2")
    function = compile(VARIANTS["layernorm_backward"].text(256, F32), "cpu")["layernorm_backward"]
    shapes = (rows, 256), (rows, 256), (rows, 1), (rows, 1), (256,)
    first, second = ([torch.randn(shape) for shape in shapes] for _ in range(2))
    prepared = replay.replay_of(graph_of(function), first, function(*first), HOST)
    with record_launches() as expected_launches:
        expected = function(*second)
    with record_launches() as launches:
        assert list(map(torch.equal, prepared(second, None), expected)) == [True] * 3
    assert [(each.kernel, each.rows) for each in launches] == [(e.kernel, e.rows) for e in expected_launches]
    assert prepared(second, expected) is None


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs huge pages")
def test_a_large_result_on_the_cpu_asks_for_huge_pages():
    x = torch.ones(1, 256).expand(33 << 10, 256)  # Too large for the C library to reuse memory for.
    rms_norm(x)
    for y in (rms_norm(x), compile(VARIANTS["rmsnorm"].text(256, F32), "cpu")["rmsnorm"](x, x[0])):
        areas = re.findall(
            r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
        )
        (flags,) = (f for start, end, f in areas if int(start, 16) <= y[99].data_ptr() < int(end, 16))
        assert "hg" in flags.split()
