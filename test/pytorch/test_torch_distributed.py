"""DDP, FSDP2 and DTensor on two processes, against plain PyTorch in one.

Each scenario runs in both workers, which meet through a file and talk over gloo on the loopback interface.
"""

import copy
import os
import subprocess
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch_harness import kernels_run, passes_in, randn, spelt_out

from norm_mlir import NormError, record_launches
from norm_mlir.torch import LayerNorm, RMSNorm, layer_norm, patch, rms_norm

if not dist.is_available():
    pytest.skip("this PyTorch has no distributed engine", allow_module_level=True)

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

WIDTH, STEPS = 32, 3
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


class SpeltOut(nn.RMSNorm):
    def forward(self, x):
        return spelt_out(x, self.weight, self.eps)


class Block(nn.Module):
    def __init__(self, first, last):
        super().__init__()
        self.first, self.last = first(WIDTH, eps=1e-6), last(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH)

    def forward(self, x):
        return self.last(x + self.down(self.up(self.first(x)).tanh()))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def fit(model, forward, batches, scale=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for x, target in batches:
        optimizer.zero_grad()
        ((forward(x) - target).square().mean() * scale).backward()
        optimizer.step()
    return [whole(parameter.detach()) for parameter in model.parameters()]


def check_training(parallelize, axis, norms=(RMSNorm, LayerNorm), scale=1):
    """Each process takes its half of `axis`. `parallelize` changes the model, and gives what to call."""
    original, model = Block(nn.RMSNorm, nn.LayerNorm), Block(*norms)
    model.load_state_dict(copy.deepcopy(original.state_dict()))
    batches = [(randn(4, 6, WIDTH), randn(4, 6, WIDTH)) for _ in range(STEPS)]
    halves = [[each.chunk(2, axis)[dist.get_rank()].contiguous() for each in batch] for batch in batches]
    with kernels_run() as kernels:
        found = fit(model, parallelize(model), halves, scale)
    assert [name.split("_")[0] for name in passes_in(kernels)[1]] == STEPS * ["layernorm", "rmsnorm"]
    assert_close(found, fit(original, original, batches))


def compiled(model):
    return torch.compile(model, backend="norm_eager")


@scenario
def ddp(mesh):
    check_training(nn.parallel.DistributedDataParallel, axis=0)


@scenario
def compiled_ddp(mesh):
    def parallelize(model):
        return compiled(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.004))

    # With such small buckets, Dynamo splits the graph before the backend sees it.
    with mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1024):
        check_training(parallelize, axis=0, norms=(SpeltOut, nn.LayerNorm))


@scenario
def fsdp2(mesh):
    def parallelize(model):
        for part in (model.first, model.last, model):
            fully_shard(part, mesh=mesh)
        return model

    check_training(parallelize, axis=0)


@scenario
def patched_fsdp2(mesh):
    def parallelize(model):
        patch(model.first)  # One norm is patched before it is sharded, and the other after.
        for part in (model.first, model):
            fully_shard(part, mesh=mesh)
        patch(model.last)
        return model

    check_training(parallelize, axis=0, norms=(SpeltOut, nn.LayerNorm))


@scenario
def compiled_fsdp2(mesh):
    def parallelize(model):
        model.compile(backend="norm_eager")
        return fully_shard(model, mesh=mesh)

    check_training(parallelize, axis=0, norms=(SpeltOut, nn.LayerNorm))


def along_the_sequence(model, mesh):
    plan = {
        "first": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=Shard(1)),
        "down": RowwiseParallel(output_layouts=Shard(1)),
        "last": SequenceParallel(use_local_output=True),
    }
    return parallelize_module(model, mesh, plan)


@scenario
def sequence_parallel(mesh):
    check_training(lambda model: along_the_sequence(model, mesh), axis=1, scale=0.5)


@scenario
def compiled_sequence_parallel(mesh):
    check_training(lambda model: compiled(along_the_sequence(model, mesh)), 1, (SpeltOut, nn.LayerNorm), 0.5)


def place(tensor, where, mesh):
    if where.is_partial():
        return DTensor.from_local(tensor / 2, mesh, [where])
    return distribute_tensor(tensor, mesh, [where])


def check_placed(mesh, tensors, placements):
    """The placements of y and of dweight, once values and gradients have matched those of whole tensors."""

    def run(x, residual, weight, bias):
        y, total = layer_norm(x, weight, bias, residual=residual)
        return y, *torch.autograd.grad(y.sin().sum() + total.cos().sum(), (x, residual, weight, bias))

    found = run(*(place(*each, mesh).requires_grad_() for each in zip(tensors, placements)))
    assert_close(tuple(map(whole, found)), run(*(each.clone().requires_grad_() for each in tensors)))
    return found[0].placements[0], found[3].placements[0]


@scenario
def placements(mesh):
    def check(shape, weight_shape, rows, weights=Replicate()):  # noqa: B008
        tensors = [randn(*each) for each in (shape, shape, weight_shape, weight_shape)]
        return check_placed(mesh, tensors, [rows, rows, weights, weights])

    assert check((4, 6, WIDTH), (WIDTH,), Replicate()) == (Replicate(), Replicate())
    assert check((4, 5, WIDTH), (WIDTH,), Shard(1)) == (Shard(1), Partial())  # Unequal shards.
    assert check((1, WIDTH), (WIDTH,), Shard(0))[0] in (Shard(0), Replicate())  # An empty one.
    assert check((4, 6, WIDTH), (6, WIDTH), Shard(1), Shard(0)) == (Shard(1), Shard(0))
    assert check((4, 6, WIDTH), (6, WIDTH), Shard(0)) == (Shard(0), Partial())
    assert check((4, 6, WIDTH), (WIDTH,), Shard(2), Shard(0))[0] != Shard(2)
    assert check((4, 6, WIDTH), (WIDTH,), Partial())[0] != Partial()


@scenario
def compiled_code_keeps_its_placements(mesh):
    def block(x, residual, weight):
        return spelt_out(total := x + residual, weight), total

    x, weight = randn(4, 6, WIDTH), randn(WIDTH)
    for rows, weights, expected in (
        (Shard(1), Replicate(), ["add_rmsnorm"]),
        (Shard(2), Shard(0), []),
    ):
        torch._dynamo.reset()
        placed = [
            place(*each, mesh).requires_grad_() for each in ((x, rows), (x.sin(), rows), (weight, weights))
        ]
        with warnings.catch_warnings(record=True) as caught, record_launches() as launches:
            warnings.simplefilter("always")
            found = compiled(block)(*placed)
        assert [launch.kernel.removesuffix("_kernel") for launch in launches] == expected
        assert any("placed otherwise" in str(each.message) for each in caught) == (not expected)
        assert [each.placements for each in found] == [each.placements for each in block(*placed)]
        assert_close(tuple(map(whole, found)), block(x, x.sin(), weight))


@scenario
def inference(mesh):
    x, weight = randn(4, 6, WIDTH), randn(WIDTH)
    placed = distribute_tensor(x, mesh, [Shard(1)]), distribute_tensor(weight, mesh, [Replicate()])
    assert_close(whole(rms_norm(*placed)), rms_norm(x, weight))
    codes, scales = rms_norm(*placed, quant=torch.int8)
    assert codes.placements == scales.placements == (Shard(1),)
    assert_close((whole(codes), whole(scales)), rms_norm(x, weight, quant=torch.int8))
    with pytest.raises(NormError, match="x is a DTensor, which takes neither out"):
        rms_norm(*placed, out=placed[0])


@scenario
def each_rank_runs_its_shard_of_a_linear_layer(mesh):
    whole_block = Block(SpeltOut, nn.LayerNorm).bfloat16().requires_grad_(False)
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    block, x = parallelize_module(copy.deepcopy(whole_block), mesh, plan), randn(2, WIDTH).bfloat16()
    with torch.no_grad(), record_launches() as launches:
        found = torch.compile(block, backend="norm_eager", options={"norm.take": "all"}, fullgraph=True)(x)
    products = [launch for launch in launches if "linear" in launch.kernel]
    shards = [each.weight.to_local().data_ptr() for each in (block.up, block.down)]
    assert all(shard in launch.arguments for shard, launch in zip(shards, products, strict=True))
    assert_close(found, whole_block(x), atol=0.05, rtol=0.02)


def work(rank, folder):
    """Leaves a file for each scenario that passed. After a failure the two are out of step, so it stops."""
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=240))
    mesh = init_device_mesh("cpu", (2,))
    for name, function in SCENARIOS.items():
        torch.manual_seed(0)
        torch._dynamo.reset()
        try:
            function(mesh)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        (folder / f"{name}.{rank}").touch()
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with (folder / "log").open("w") as log:
        workers = [
            subprocess.Popen([sys.executable, __file__, rank, folder], env=os.environ | settings, stderr=log)
            for rank in "01"
        ]
        try:
            for worker in workers:
                worker.wait(600)
        finally:
            for worker in workers:
                worker.kill()
    return folder


@pytest.mark.parametrize("name", SCENARIOS)
def test_two_processes_match_one(name, finished):
    assert len(list(finished.glob(f"{name}.[01]"))) == 2, (finished / "log").read_text()


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]))
