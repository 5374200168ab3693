"""Streams, graphs and devices. These need a GPU."""

import threading

import numpy as np
import pytest
from harness import assert_within_tolerance, gpu_target, inputs_for, variant

import norm_mlir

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
