"""Changes real norms, quantisers, ropes and products by one op, and compares compiled with eager PyTorch.

    python test/mutation/mutation.py --minutes 10 --seed 0 [--device cuda] [--backend norm]

Each mutant follows from its seed alone, so `--seed N --count 1` repeats a finding.
"""

import argparse
import inspect
import itertools
import math
import signal
import sys
import threading
import time
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from random import Random

import torch
from mutation_edits import EDITS
from mutation_oracle import difference, noisy_runs, sharing
from mutation_spellings import OVERFLOW_TO_NAN, PRODUCTS, SPELLINGS, WITHOUT_NORM, N
from torch import fx
from torch.fx.passes.shape_prop import ShapeProp

import norm_mlir
import norm_mlir.torch

VALUES = ("ordinary", "special rows", "special operands", "extreme rows")


@dataclass
class Mutant:
    seed: int
    spelling: object
    device: str
    dtype: torch.dtype
    shape: tuple
    trains: bool
    dynamic: bool
    module: fx.GraphModule = None

    def __str__(self):
        modes = ["training"] * self.trains + ["dynamic"] * self.dynamic
        heading = " ".join(map(str, [self.spelling.__name__, self.dtype, self.shape, *modes]))
        lines = (line.partition(";")[0] for line in self.module.code.strip().splitlines() if line.strip())
        return "\n".join([f"seed {self.seed}: {heading}", *lines])

    def inputs(self, values):
        generator, random = torch.Generator().manual_seed(self.seed), Random(self.seed)
        shapes = {"w": (N,), "b": (N,), "cos": self.shape[-2:], "sin": self.shape[-2:], "s": ()}
        shapes |= {"m": (N, N), "u": (N, N)}
        names = inspect.signature(self.spelling).parameters
        tensors = {name: torch.randn(shapes.get(name, self.shape), generator=generator) for name in names}
        if "s" in tensors:
            tensors["s"] = tensors["s"].abs() / 16 + 0.01
        rows = tensors["x"].view(-1, N)
        if values == "special rows":
            for other in tensors.values():
                if other.shape == self.shape:
                    other.view(-1, N)[0] = 0
            rows[1], rows[2], rows[3] = -rows[1].abs() - 1, 0.75, rows[3] / 4096
            rows[4, 3], rows[5, 0], rows[6, -1], rows[7] = math.nan, math.inf, -math.inf, rows[7] * 300
        elif values == "extreme rows":
            rows[0], rows[1] = rows[0] * 1e25, rows[1] * 1e-25
        elif values == "special operands":
            for other in list(tensors.values())[1:]:
                other.view(-1)[random.randrange(other.numel())] = random.choice((0, -1, math.inf, math.nan))
        # A tensor with no axes may stay on the host, which changes how PyTorch rounds it.
        place = random.choice(("cpu", self.device))
        return [
            (t.to(place) if name == "s" else t.to(self.device, self.dtype)).requires_grad_(self.trains)
            for name, t in tensors.items()
        ]


def make_mutant(seed, device, edits=1, spellings=SPELLINGS):
    random = Random(seed)
    mutant = Mutant(
        seed,
        random.choice(spellings),
        device,
        random.choice((torch.float32, torch.float32, torch.bfloat16, torch.float16)),
        random.choice(((2, 4, N), (2, 4, N), (1, N, N))),
        trains=random.random() < 0.3,
        dynamic=random.random() < 0.08,
    )
    mutant.trains &= not mutant.spelling.__name__.startswith(("int8", "fp8"))
    if mutant.spelling in PRODUCTS:
        mutant.shape, mutant.dtype = (2, 4, N), random.choice((torch.bfloat16, torch.float16))
        mutant.trains = False
    while True:
        with suppress(Exception):  # The edit found no place, or PyTorch refuses the program.
            module = fx.symbolic_trace(mutant.spelling)
            for _ in range(edits):
                ShapeProp(module).propagate(*mutant.inputs("ordinary"))
                random.choice(EDITS)(module.graph, random)
                module.graph.eliminate_dead_code()
                mutant.module = module = fx.GraphModule(module, module.graph)
                run(module.forward, mutant.inputs("ordinary"))
            return mutant


def run(function, inputs):
    """Returns the results, and the gradients of the inputs if they need any."""
    results = function(*inputs)
    results = list(results) if isinstance(results, tuple) else [results]
    if not all(map(torch.is_tensor, results)):
        raise TypeError("a result is not a tensor")
    if not inputs[0].requires_grad:
        return results, []
    trained, generator = [each for each in results if each.requires_grad], torch.Generator().manual_seed(0)
    incoming = [(torch.randint(1, 65, r.shape, generator=generator) / 32 - 65 / 64).to(r) for r in trained]
    gradients = torch.autograd.grad(trained, inputs, incoming, materialize_grads=True)
    return [each.detach() for each in results], gradients


def differences(mutant, compiled, values, peers):
    """Yields what differs from eager PyTorch by more than it does in the runs of `peers`."""
    # Each run has inputs of its own, since a mutant may write to them.
    found, expected = (run(function, mutant.inputs(values)) for function in (compiled, mutant.module.forward))
    if sharing(found[0]) != sharing(expected[0]):
        yield f"results share memory as {sharing(found[0])}, not {sharing(expected[0])}"
    # Where f32 overflows inside a formula is one of the documented differences.
    kinds = ("result",) if values == "extreme rows" else ("result", "gradient")
    noisy = None
    for kind, name in enumerate(kinds):
        for position, (ours, theirs) in enumerate(zip(found[kind], expected[kind], strict=True)):
            if difference(ours, theirs, [theirs], name == "gradient"):
                noisy = noisy or [run(function, mutant.inputs(values)) for function in peers]
                others = [each[kind][position] for each in noisy]
                if text := difference(ours, theirs, others, name == "gradient"):
                    yield f"{name} {position} on {values}: {text}"


def check(mutant, backend):
    """Returns whether any of our kernels ran, and what differs from eager PyTorch."""
    torch._dynamo.reset_code(mutant.module.forward.__code__)
    takes_rows = isinstance(backend, str) and (mutant.spelling in WITHOUT_NORM or mutant.seed % 2)
    options = {"norm.take": "rows" if takes_rows else "norms"} if isinstance(backend, str) else None
    if isinstance(backend, str) and mutant.spelling in PRODUCTS:
        options = {"norm.take": "all"}
    compiled = torch.compile(mutant.module.forward, backend=backend, dynamic=mutant.dynamic, options=options)
    peers = noisy_runs(mutant.module)
    if backend == "norm":  # Inductor compiles the ops outside our kernels, and drops their roundings.
        peers.append(torch.compile(mutant.module.forward, dynamic=mutant.dynamic))
    values = VALUES[:-1] if mutant.spelling in OVERFLOW_TO_NAN else VALUES
    with warnings.catch_warnings(), norm_mlir.record_launches() as launches:
        warnings.simplefilter("ignore")
        try:
            found = [text for each in values for text in differences(mutant, compiled, each, peers)]
        except Exception:
            found = [traceback.format_exc(limit=-4)]
    return bool(launches), found


def search(seeds, device="cpu", backend="norm_eager", report=print, edits=1, spellings=SPELLINGS):
    """Checks a mutant for each seed, reports each finding, and returns the counts."""
    counts = Counter(mutants=0, ran_kernels=0, ran_kernels_in_training=0, findings=0)
    for seed in seeds:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            mutant = make_mutant(seed, device, edits, spellings)
        ran, found = check(mutant, backend)
        counts.update(
            mutants=1,
            ran_kernels=int(ran),
            ran_kernels_in_training=int(ran and mutant.trains),
            findings=int(bool(found)),
        )
        if found:
            report("\n".join([str(mutant), *found, ""]))
        if counts["mutants"] % 100 == 0:
            torch._dynamo.reset()
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=1, help="of this process's CPU time")
    parser.add_argument("--seed", type=int, default=0, help="of the first mutant")
    parser.add_argument("--count", type=int, help="stop after this many mutants")
    parser.add_argument("--edits", type=int, default=1, help="how many ops of each mutant are changed")
    parser.add_argument("--products", action="store_true", help="start only from linear layers")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--backend", default="norm_eager", choices=("norm_eager", "norm"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    start, interrupted = time.process_time(), threading.Event()
    signal.signal(signal.SIGINT, lambda *_: interrupted.set())  # Ctrl-C still gives the counts.
    seeds = itertools.islice(itertools.count(options.seed), options.count)
    seeds = itertools.takewhile(lambda _: time.process_time() - start < 60 * options.minutes, seeds)
    seeds = itertools.takewhile(lambda _: not interrupted.is_set(), seeds)
    counts = search(
        seeds,
        options.device,
        options.backend,
        partial(print, flush=True),
        options.edits,
        PRODUCTS if options.products else SPELLINGS,
    )
    print(", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items()), end="")
    print(f", in {(time.process_time() - start) / 60:.1f} CPU minutes")
    return int(counts["findings"] > 0)


if __name__ == "__main__":
    sys.exit(main())
