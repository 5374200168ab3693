"""Streams, graphs and devices. These need a GPU."""

import threading

import numpy as np
import pytest
from harness import assert_within_tolerance, gpu_target, inputs_for, variant, with_geometry

import norm_mlir
from norm_mlir._program import machine_for
from norm_mlir.lowering.abi import Interface
from norm_mlir.runtime.function import CompiledFunction

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not gpu_target(), reason="no GPU")]


def p_and_q(columns, device="cuda"):
    p = torch.tensor([1.0, 2, 3, 4], device=device).repeat(3, columns // 4)
    return p.bfloat16(), torch.ones(columns, dtype=torch.bfloat16, device=device), (p / 7.5**0.5).bfloat16()


@pytest.mark.parametrize(("columns", "warm"), [(1028, True), (1036, False)])
def test_a_captured_graph_replays_on_new_data(columns, warm):
    rmsnorm, (x, weight, q) = norm_mlir.compile(variant("rmsnorm", columns))["f"], p_and_q(columns)
    if warm:
        rmsnorm(x, weight)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = rmsnorm(x, weight)
    x.neg_()
    graph.replay()
    assert torch.equal(y, -q)


def test_the_launch_waits_for_the_current_stream():
    rmsnorm, (x, weight, q) = norm_mlir.compile(variant("rmsnorm", 1024))["f"], p_and_q(1024)
    rmsnorm(x, weight)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        y = rmsnorm(x.neg_(), weight)
    torch.cuda.synchronize()
    assert torch.equal(y, -q)


def test_a_thread_with_no_context():
    rmsnorm, (x, weight, q) = norm_mlir.compile(variant("rmsnorm", 1044))["f"], p_and_q(1044)
    y = torch.empty_like(x)
    thread = threading.Thread(target=rmsnorm, args=(x, weight), kwargs={"out": y})
    thread.start()
    thread.join()
    assert torch.equal(y, q)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_tensors_device_is_used():
    x, weight, q = p_and_q(1024, "cuda:1")
    assert torch.equal(norm_mlir.compile(variant("rmsnorm", 1024))["f"](x, weight), q)
    assert torch.cuda.current_device() == 0


def test_numpy_goes_through_device_memory():
    text = variant("rmsnorm_add_dq", 1024)
    arguments = inputs_for(text)
    with norm_mlir.record_launches() as launches:
        results = norm_mlir.compile(text)["f"](*arguments)
    assert [launch.target for launch in launches] == [gpu_target()]
    assert all(isinstance(result, np.ndarray) for result in results)
    assert_within_tolerance(text, arguments, results)


def test_the_wrong_device_is_named():
    x, weight, _ = p_and_q(1024)
    text = variant("rmsnorm", 1024)
    with pytest.raises(norm_mlir.NormError, match=r"argument 1 \(weight\) is on cpu"):
        norm_mlir.compile(text)["f"](x, weight.cpu())
    with pytest.raises(norm_mlir.NormError, match=r"argument 0 \(x\) is on the CPU"):
        norm_mlir.compile(text)["f"](x.cpu(), weight.cpu())
    with pytest.raises(norm_mlir.NormError, match="GPU 0, but @f is compiled for cpu"):
        norm_mlir.compile(text, "cpu")["f"](x, weight)


THROUGH_SHARED_MEMORY = b"""
.version 7.8
.target sm_90
.address_size 64
.extern .shared .align 4 .b8 dynamic[];
.visible .entry k(.param .u64 unused, .param .u64 ids) {
  .reg .b32 %x, %y, %z, %v;
  .reg .b64 %p, %o;
  griddepcontrol.wait;
  mov.u32 %x, %ctaid.x;
  mov.u32 %y, %ctaid.y;
  mov.u32 %z, %ctaid.z;
  mad.lo.u32 %v, %y, 16, %x;
  mad.lo.u32 %v, %z, 256, %v;
  st.volatile.shared.u32 [dynamic+65532], %v;
  ld.volatile.shared.u32 %v, [dynamic+65532];
  mad.lo.u32 %y, %z, 3, %y;
  mad.lo.u32 %x, %y, 2, %x;
  mul.wide.u32 %o, %x, 4;
  ld.param.u64 %p, [ids];
  add.u64 %p, %p, %o;
  st.u32 [%p], %v;
  ret;
}
"""
needs_hopper = pytest.mark.skipif(
    not torch.version.cuda or not gpu_target() or torch.cuda.get_device_capability() < (9, 0),
    reason="programmatic dependent launch needs sm_90",
)


@needs_hopper
@pytest.mark.parametrize("attributes", [(), ("programmatic_dependent_launch",)])
def test_a_cuda_launch_has_three_axes_and_64_kib_of_dynamic_shared_memory(attributes):
    run = with_geometry(machine_for(None, False), {"binary": THROUGH_SHARED_MEMORY}, 64 << 10, attributes)
    ids, graph = torch.zeros(24, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # Only a launch on the right stream is captured.
        run(ids.data_ptr(), torch.cuda.current_stream().cuda_stream)
    assert not ids.any()
    graph.replay()
    assert ids.tolist() == [z << 8 | y << 4 | x for z, y, x in np.ndindex(4, 3, 2)]


@needs_hopper
def test_a_repeated_cuda_launch_keeps_its_attributes(monkeypatch):
    monkeypatch.setattr(Interface, "shared_bytes", 64 << 10)
    monkeypatch.setattr(Interface, "attributes", ("programmatic_dependent_launch",))
    x, weight, q = p_and_q(1052)
    for _ in range(3):
        torch.cuda.synchronize()  # This kernel does not wait for the one before it.
        assert torch.equal(norm_mlir.torch.rms_norm(x, weight, 1e-6), q)
        monkeypatch.setattr(CompiledFunction, "__call__", None)
