"""The HIP runtime, through its real ctypes calls, on a stand-in library whose devices are the simulator."""

import ctypes
import math
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import sim_harness
import standin_hip
import torch
from harness import backward, inputs_for, one_op, with_geometry

import norm_mlir
from norm_mlir import NormError
from norm_mlir._simulator import SimulatorFault
from norm_mlir.lowering.abi import Interface
from norm_mlir.lowering.backends.toolchain import assemble
from norm_mlir.passes.targets import find_target
from norm_mlir.runtime import machine as devices
from norm_mlir.runtime.arrays import Place
from norm_mlir.runtime.devices.hip import HIP
from norm_mlir.runtime.function import graph_of
from norm_mlir.runtime.kernel import load_kernel
from norm_mlir.torch._execution import arrays, replay

VARIANTS = Path(__file__).parents[1].joinpath("inputs", "variants.mlir").read_text().replace("8192", "128")
MI300 = "gfx942:sramecc+:xnack-"
P = torch.tensor([1.0, 2.0, 3.0, 4.0]).repeat(3, 32)
Q = (P / math.sqrt(7.5)).bfloat16()

both_layouts = pytest.mark.parametrize("major", [5, 7])


class OnGPU(torch.Tensor):
    """A tensor in a stand-in device's memory, which answers as one of a ROCm PyTorch does."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device = property(lambda self: torch.device("cuda", self.gpu))


class Bench:
    def __init__(self, gpus, library):
        self.gpus, self.library = gpus, library
        self.streams = {}
        """PyTorch's current stream, by device."""

    def empty(self, device, *shape):
        memory = self.gpus.allocate(device, 2 * math.prod(shape))[1]
        return self.mark(torch.frombuffer(memory, dtype=torch.bfloat16).view(shape), device)

    def mark(self, tensor, device):
        marked = tensor.as_subclass(OnGPU)
        marked.gpu = device
        return marked

    def rmsnorm_of_p(self, device):
        """x, the weight and room for the result."""
        return (
            self.empty(device, 3, 128).copy_(P),
            self.empty(device, 128).fill_(1),
            self.empty(device, 3, 128),
        )

    def current_device(self):
        self.library.hipGetDevice(ctypes.byref(device := ctypes.c_int()))
        return device.value


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    # Under HIP's own name, they would pass for the machine's library in every later test.
    folder = tmp_path_factory.mktemp("hip")
    return {major: ctypes.CDLL(standin_hip.build(folder / f"hip{major}.so", major)) for major in (5, 7)}


@pytest.fixture
def major():
    return 7


@pytest.fixture
def bench(libraries, major, monkeypatch):
    def forget_drivers():
        devices._open.cache_clear()
        load_kernel.cache_clear()

    def load(machine, build, load=devices.Machine.load):
        gpus.register(build.products["binary"], build.products["asm"])
        return load(machine, build)

    with standin_hip.GPUs(MI300, MI300) as gpus:
        bench = Bench(gpus, libraries[major])
        monkeypatch.setenv("STANDIN_HIP_FD", str(gpus.fd))
        monkeypatch.setitem(devices._DRIVERS, "amd", lambda: HIP(bench.library))
        monkeypatch.setattr(devices.Machine, "load", load)
        monkeypatch.setattr(arrays, "GPU_VENDOR", "amd")
        monkeypatch.setattr(
            torch._C, "_cuda_getCurrentRawStream", lambda device: bench.streams.get(device, 0), raising=False
        )
        bench.library.hipSetDevice(0)
        forget_drivers()
        yield bench
        forget_drivers()
    assert not gpus.faults


def only(name):
    """One variant and the type aliases, which compile sooner than the whole file."""
    aliases, *functions = VARIANTS.split("func.func")
    return aliases + next(f"func.func{text}" for text in functions if text.startswith(f" @{name}("))


def rmsnorm():
    return norm_mlir.compile(only("rmsnorm"), "gfx942")["rmsnorm"]


def numpy_rmsnorm():
    return rmsnorm()(P.numpy().astype(ml_dtypes.bfloat16), np.ones(128, ml_dtypes.bfloat16))


@both_layouts
@pytest.mark.parametrize(
    ("reported", "target"),
    [(MI300, "gfx942"), ("gfx90a:sramecc-:xnack+", "gfx90a"), ("gfx1201", "gfx1201"), ("gfx1036", "cpu")],
)
def test_the_default_target_is_the_current_devices_chip(bench, monkeypatch, reported, target):
    monkeypatch.delitem(devices._DRIVERS, "nvidia")
    bench.gpus.chips = ("gfx950", reported)
    bench.library.hipSetDevice(1)
    assert devices.default_target() == target


def test_amd_is_tried_before_nvidia(bench, monkeypatch):
    monkeypatch.setitem(devices._DRIVERS, "nvidia", lambda: pytest.fail("CUDA was opened"))
    assert norm_mlir.compile(only("rmsnorm")).target == "gfx942"


@both_layouts
@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
def test_numpy_arrays_are_staged_on_the_current_device(bench, target):
    bench.gpus.chips = ("gfx950", target)
    bench.library.hipSetDevice(1)
    x, residual = np.random.default_rng(0).standard_normal((2, 5, 256)).astype(ml_dtypes.bfloat16)
    arguments = x[:, ::2], residual[::-1, :128], x[0, :128], residual[0, :128].astype(np.float32)
    results = norm_mlir.compile(only("rmsnorm_add_sq"))["rmsnorm_add_sq"](*arguments)
    expected = norm_mlir.compile(only("rmsnorm_add_sq"), target, simulate=True)["rmsnorm_add_sq"](*arguments)
    assert [r.tobytes() for r in results] == [e.tobytes() for e in expected]
    assert [launch.device for launch in bench.gpus.launches] == [1]
    assert not bench.gpus.allocations


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        one_op("quant", ["?x3x128xf32"], ["?x3x128xi8", '?x3x4xf32, "column_major"']),
        one_op("quant", ["?x128xf32"], ["?x128xf4E2M1FN", '?x4xf8E8M0FNU, "shuffled"']),
        backward("layernorm", "?x128xf32", "128xf32", sums=2),
    ],
    ids=["column_major", "shuffled", "workspaces"],
)
def test_staged_results_keep_their_layouts(bench, monkeypatch, text):
    monkeypatch.setattr(devices.Machine, "compute_units", 1)  # As in the simulator, for the same slices.
    arguments = inputs_for(text, rows=9)
    results = norm_mlir.compile(text, "gfx942")["f"](*arguments)
    expected = norm_mlir.compile(text, "gfx942", simulate=True)["f"](*arguments)
    assert bench.gpus.launches
    assert [(r.strides, r.tobytes()) for r in results] == [(e.strides, e.tobytes()) for e in expected]


def test_an_empty_batch_launches_nothing(bench):
    y = rmsnorm()(np.empty((0, 128), ml_dtypes.bfloat16), np.ones(128, ml_dtypes.bfloat16))
    assert y.shape == (0, 128)
    assert not bench.gpus.launches


@both_layouts
def test_arguments_arrive_whole_and_in_order(bench):
    stride = 2**32 + 128
    x = bench.mark(bench.empty(0, 3, stride)[:, :128], 0).copy_(P)
    _, weight, y = bench.rmsnorm_of_p(0)
    rmsnorm()(x, weight, out=y)
    (launch,) = bench.gpus.launches
    pointers = [tensor.data_ptr() for tensor in (x, weight, y)]
    assert list(struct.unpack("<6q", launch.arguments)) == [*pointers, 3, stride, 128]
    assert torch.equal(y, Q)


@both_layouts
def test_a_launch_goes_to_the_tensors_device_and_its_stream(bench):
    bench.streams = {device: bench.gpus.stream(device) for device in (0, 1)}
    function = rmsnorm()
    for current, device in [(0, 1), (0, 0), (1, 0), (1, 1)]:
        bench.library.hipSetDevice(current)
        x, weight, y = bench.rmsnorm_of_p(device)
        function(x, weight, out=y)
        assert torch.equal(y, Q)
        assert bench.gpus.launches[-1][:2] == (device, bench.streams[device])
        assert bench.current_device() == current
    assert bench.gpus.calls.count("hipModuleLoadData") == 2


def _through_dynamic_lds(simulate, shared_bytes):
    """Each workgroup passes its ID through the word after 2 KiB of LDS, of which 1 KiB is static."""
    body = (
        "s_lshl_b32 s5, s4, 8; s_lshl_b32 s6, s3, 4; s_or_b32 s5, s5, s6; s_or_b32 s5, s5, s2; "
        "v_mov_b32 v1, s5; "
        "ds_write_b32 v30, v1 offset:2048; s_waitcnt 0; ds_read_b32 v2, v30 offset:2048; s_waitcnt 0; "
        "s_mul_i32 s4, s4, 3; s_add_u32 s4, s4, s3; s_mul_i32 s4, s4, 2; s_add_u32 s4, s4, s2; "
        "v_lshl_add_u32 v30, s4, 2, v30; global_store_dword v30, v2, s[22:23]"
    )
    ids = {"system_sgpr_workgroup_id_y": 1, "system_sgpr_workgroup_id_z": 1}
    text = sim_harness.module("gfx942", {"k": body}, **ids)
    products = {"binary": assemble(text, "gfx942"), "asm": text}
    return with_geometry(devices.Machine(find_target("gfx942"), simulate), products, shared_bytes)


@pytest.mark.parametrize("simulate", [False, True], ids=["hip", "simulator"])
def test_a_launch_has_three_axes_and_dynamic_lds(bench, simulate):
    ids = np.frombuffer(bench.gpus.allocate(0, 96)[1], np.int32)
    with norm_mlir.record_launches() as launches:
        _through_dynamic_lds(simulate, 1028)(ids.ctypes.data)
    assert ids.tolist() == [z << 8 | y << 4 | x for z, y, x in np.ndindex(4, 3, 2)]
    assert [(launch.grid, launch.block) for launch in launches] == [(24, 1)]
    assert len(bench.gpus.launches) == (not simulate)


@pytest.mark.parametrize(
    ("shared_bytes", "error", "message"),
    [
        (1024, SimulatorFault, "out-of-bounds"),
        (64513, NormError, "room for 64512 bytes of dynamic LDS, not 64513"),
    ],
)
def test_the_simulator_holds_a_launch_to_its_dynamic_lds(shared_bytes, error, message):
    ids = np.zeros(24, np.int32)
    with pytest.raises(error, match=message):
        _through_dynamic_lds(True, shared_bytes)(ids.ctypes.data)


def test_a_replay_launches_as_the_general_path_does(bench, monkeypatch):
    monkeypatch.setattr(Interface, "shared_bytes", 4096)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", bench.current_device, raising=False)
    monkeypatch.setattr(replay, "_allocators", SimpleNamespace(_empty_strided_cuda=None))
    function, (*first, y), (*second, other) = rmsnorm(), bench.rmsnorm_of_p(0), bench.rmsnorm_of_p(0)
    function(*first, out=y)
    prepared = replay.replay_of(graph_of(function), first, [y], Place("amd"))
    bench.streams[0] = bench.gpus.stream(0)
    assert prepared(second, [other])[0] is other and torch.equal(other, Q)
    general, repeated = bench.gpus.launches
    assert repeated._replace(arguments=general.arguments) == general._replace(stream=bench.streams[0])
    assert repeated.shared_bytes == 4096


def test_each_thread_has_its_own_current_device(bench):
    bench.library.hipSetDevice(1)
    function, (x, weight, y) = rmsnorm(), bench.rmsnorm_of_p(1)
    function(x, weight, out=y)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function, x, weight, out=y.zero_()).result()
        assert pool.submit(bench.current_device).result() == 0
    assert torch.equal(y, Q)


def test_a_wrong_chip_is_refused_before_anything_is_loaded(bench):
    bench.gpus.chips = (MI300, "gfx90a:sramecc+:xnack-")
    x, weight, y = bench.rmsnorm_of_p(1)
    with pytest.raises(NormError, match=r"compiled for gfx942, but GPU 1 is gfx90a$"):
        rmsnorm()(x, weight, out=y)
    assert "hipModuleLoadData" not in bench.gpus.calls
    assert bench.current_device() == 0


@pytest.mark.parametrize("warm", [False, True])
def test_a_captured_launch_replays_on_new_values(bench, warm):
    stream = bench.streams[1] = bench.gpus.stream(1)
    function, (x, weight, y) = rmsnorm(), bench.rmsnorm_of_p(1)
    if warm:
        function(x, weight, out=y)
        bench.gpus.calls.clear()
    with bench.gpus.capture(stream) as graph:
        function(x, weight, out=y.zero_())
    assert not y.any()
    if warm:
        assert bench.gpus.calls == ["hipSetDevice", "hipModuleLaunchKernel", "hipSetDevice"]
    x.neg_()
    bench.gpus.run(*graph)
    assert torch.equal(y, -Q)


def test_numpy_arrays_cannot_be_staged_during_a_capture(bench):
    with bench.gpus.capture(bench.gpus.stream(0)), pytest.raises(NormError, match=r"hipMalloc .*\(900\)"):
        numpy_rmsnorm()


@pytest.mark.parametrize("function", ["hipMalloc", "hipModuleLoadData", "hipModuleLaunchKernel", "hipFree"])
def test_an_error_has_hips_text_and_is_not_left_for_pytorch(bench, function):
    bench.gpus.failures[function] = standin_hip.OUT_OF_MEMORY
    with pytest.raises(NormError, match=rf"^{function} failed: the stand-in's text for 2 \(2\)$"):
        numpy_rmsnorm()
    assert bench.library.hipGetLastError() == 0
    assert function == "hipFree" or not bench.gpus.allocations


def test_the_first_of_several_errors_is_raised(bench):
    bench.gpus.failures = dict.fromkeys(["hipMemcpyDtoH", "hipFree"], standin_hip.ILLEGAL_ADDRESS)
    with pytest.raises(NormError, match=r"^hipMemcpyDtoH failed"):
        numpy_rmsnorm()


def test_a_loaded_image_is_kept_for_hip(bench):
    numpy_rmsnorm()
    (binary,) = bench.gpus._assembly
    driver, image = devices._open("amd"), bytes(bytearray(binary))
    references = sys.getrefcount(image)
    driver.load(image, bench.gpus.launches[0].name)
    assert sys.getrefcount(image) > references


def test_with_no_device_the_error_offers_the_simulator(bench):
    bench.gpus.chips = ()
    with pytest.raises(NormError, match=r"has no AMD GPU .*--simulate"):
        numpy_rmsnorm()


@pytest.mark.parametrize("width", [3, 3072])
def test_no_launch_has_2_to_the_32_threads(bench, width):
    rows, tensor = 2**26 + 1, f"tensor<?x{width}xbf16>"
    layernorm = norm_mlir.compile(f"""func.func @f(%x: {tensor}) -> {tensor} {{
      %y = "norm.layernorm"(%x) {{eps = 1.0e-5 : f32}} : ({tensor}) -> {tensor}
      return %y : {tensor}
    }}""")["f"]
    x, y = bench.empty(0, rows, width), bench.empty(0, rows, width)
    stream = bench.streams[0] = bench.gpus.stream(0)
    with bench.gpus.capture(stream) as graph:
        layernorm(x, out=y)
    done = 0
    for launch in graph:
        source, destination, count = struct.unpack_from("<3q", launch.arguments)
        assert launch.grid[0] * launch.block[0] < 2**32
        assert source - x.data_ptr() == destination - y.data_ptr() == done * width * 2
        done += count
    assert done == rows
    if width > 3:  # These rows take a wave or more each, which leaves a last launch small enough to run.
        assert len(graph) > 1
        x[-1] = torch.tensor([1.0, 2.0, 3.0]).repeat(width // 3)
        bench.gpus.run(graph[-1])
        assert y[-1].tolist() == [-1.2265625, 0, 1.2265625] * (width // 3)
