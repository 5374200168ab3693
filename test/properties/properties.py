"""What holds for every program. Each property takes a machine, and `pick` to make its choices with.

This also runs them by seed, without Hypothesis: python test/properties/properties.py gfx942 --seeds 0 500
"""

import argparse
import itertools
import random
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
from random_programs import random_case

from norm_mlir import _simulator
from norm_mlir._measure.kernel_statistics import statistics
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.building import build_function
from norm_mlir.dialect.context import parse, session
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.rewriting import body_of, inlined
from norm_mlir.dialect.types import Tensor
from norm_mlir.lowering.backends.amd import code_object
from norm_mlir.lowering.pipeline.stages import build, mlir_stages, outline
from norm_mlir.passes.fuse.joining import ONE_LAUNCH
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.passes.schedule.pins import Entry, Tuning
from norm_mlir.passes.targets import find_target
from norm_mlir.runtime.kernel import load_kernel

sys.path.append(str(Path(__file__).parents[1]))

from harness import Machine, assert_within_tolerance, fenced, same_bits, spread

_SEEDS = range(64)


class Refused(Exception):
    """The case is one that the manual rules out."""


def _described(property_):
    """Gives a property a random program, and adds that to its failure."""

    def run(machine, pick):
        case = random_case(pick)
        try:
            property_(machine, pick, case)
        except Exception as error:
            error.add_note(repr(case))
            raise

    run.__name__ = property_.__name__
    return run


@_described
def special_values_match_the_reference(machine, pick, case):
    arguments = case.arrays(pick(_SEEDS))
    rows = [array for array, (_, role) in zip(arguments, case.arguments) if role == "rows" and array.size]
    for _ in range(pick((0, 1, 2, 3)) if rows else 0):
        array = pick(rows)
        row = array[tuple(pick((0, size // 2, -1)) for size in array.shape[:-1])]
        columns = pick((slice(1), slice(-1, None), slice(32), slice(None)))
        if pick((False, True)):
            row[columns] = pick((0.0, -0.0, 3.0, np.nan, np.inf, -np.inf))
        else:
            row[columns] = np.clip(row[columns], -4, 4).astype(np.float32) * pick((300.0, 1e-3, 1e-7, 1e-36))
    assert_within_tolerance(case.text, arguments, machine.run(case.text, *arguments))


@_described
def layouts_and_aliases_keep_the_bits(machine, pick, case):
    arrays = zip(case.arrays(pick(_SEEDS)), case.arguments)
    views = [_laid_out(array, machine, pick, may_repeat=role != "slots") for array, (_, role) in arrays]
    packed = [view.copy() for view in views]
    expected = machine.run(case.text, *packed)
    assert_within_tolerance(case.text, packed, expected)
    outs, unwritten = [], {i for i, view in enumerate(views)}
    for result in expected:
        fitting = [
            i
            for i in sorted(unwritten)
            if (views[i].shape, views[i].dtype, views[i].flags.writeable)
            == (result.shape, result.dtype, True)
        ]
        if fitting and pick((False, True, True)):
            unwritten.remove(alias := pick(fitting))
            outs.append(views[alias])
        else:
            outs.append(_laid_out(np.zeros_like(result), machine, pick) if pick((False, True)) else None)
    layouts = [None if a is None else (a.strides, a.ctypes.data % 16) for a in (*views, *outs)]
    found = machine.run(case.text, *views, out=outs)
    assert same_bits(found, expected), (layouts, unwritten)
    assert all(out is None or same_bits([out], [result]) for out, result in zip(outs, expected)), layouts
    assert all(same_bits([views[i]], [packed[i]]) for i in unwritten), layouts


def _laid_out(array, machine, pick, may_repeat=False):
    """The same numbers elsewhere in memory, or with `may_repeat` perhaps the first of them many times."""
    kinds = ["packed", "spread", "spread", "transposed", "fortran", *["repeated"] * may_repeat]
    kinds += [] if machine.name == "gpu" else ["reversed", "fenced"]
    match pick(kinds) if array.ndim and array.size else "packed":
        case "spread":
            return spread(array, pick((0, 1, 2, 4, 8)), pick((0, 1, 3, 8)))
        case "transposed":
            order = (*reversed(range(array.ndim - 1)), -1)
            return array.transpose(order).copy().transpose(order)
        case "fortran":
            return array.copy("F")
        case "repeated":
            return np.broadcast_to(array[:1], array.shape)
        case "reversed":
            return array[::-1].copy()[::-1]
        case "fenced":
            return fenced(array, at_end=pick((True, False)))
    return array


@_described
def a_pinned_schedule_is_right_or_refused(machine, pick, case):
    choices = {
        "vector_width": (2, 1, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32),
        "chunks": (2, 1, 3, 4, 7),
        "resident": (False, True),
        "prefetch": (0, 1, 5),
        "backwards": (True, False),
        "lookahead": (False, True),
    }
    if machine.name != "cpu":
        choices |= {
            # The simulator takes a thread that walks a very long row for one in an endless loop.
            "threads_per_row": [n for n in (64, 1, 2, 8, 32, 128, 192, 512) if case.shape[-1] <= 1024 * n],
            "rows_per_block": (1, 2, 3),
            "cache_hint": ("stream", "none", "stream_residual"),
        }
    pins = {name: pick(choices[name]) for name in [pick(list(choices)) for _ in range(pick((1, 2, 3)))]}
    arguments, tuning = case.arrays(pick(_SEEDS)), Tuning.of([Entry(tuple(pins.items()))])
    try:
        with session():
            options = ScheduleOptions(machine.target, row_length=case.shape[-1], tuning=tuning)
            build(parse(case.text), options, "scheduled")
    except IRError as error:
        raise Refused from error
    try:
        with _unless_it_spills():
            assert_within_tolerance(case.text, arguments, machine.run(case.text, *arguments, tuning=tuning))
    except Exception as error:
        error.add_note(f"pinned: {pins}")
        raise


@contextmanager
def _unless_it_spills():
    """Refuses a case whose kernel has scratch memory, which the simulator lacks."""
    load_kernel.cache_clear()  # The kernel must be loaded here, for its binary to be seen.
    with mock.patch.object(_simulator, "load", wraps=_simulator.load) as load:
        try:
            yield
        except _simulator.SimulatorFault as error:
            if _spills(load.call_args.args[0]):
                raise Refused from error
            raise


def _spills(binary):
    """Bytes 4 to 7 of a kernel's descriptor hold the size of its scratch memory."""
    return any(any(kernel.descriptor[4:8]) for kernel in code_object.read(binary).values())


@_described
def every_stage_prints_parses_and_goes_on(machine, pick, case):
    target = pick(("cpu", "sm_90")) if machine.name == "cpu" else machine.target
    options = ScheduleOptions(target, pick((16, 16, 4, 2)), pick((case.shape[-1], 0)))
    stages, generic = mlir_stages(options), pick((False, True))
    with session():
        direct, text = build(parse(case.text), options, "scheduled", keep=stages).products, case.text
        for name, step in stages.items():
            module = parse(text)
            step.run(module.operation)
            assert str(module) == direct[name], f"{name} for {options}"
            text = module.operation.get_asm(print_generic_op_form=generic)
        assert str(parse(text)) == direct[name]


@_described
def default_schedules_need_no_scratch_memory(machine, pick, case):
    options = ScheduleOptions(machine.target, pick((16, 16, 4, 2)), pick((case.shape[-1], 0)))
    with session():
        built = build(parse(case.text), options)
    for kernel in statistics(built, find_target(machine.target)):
        assert kernel.scratch_bytes == 0 and kernel.instructions >= 0, (options, kernel)


def programs_may_share_a_launch(machine, pick):
    cases = list(
        itertools.islice(filter(_is_one_kernel, iter(lambda: random_case(pick), None)), pick((2, 3)))
    )

    def body(arguments):
        remaining = iter(arguments)
        return [result for function in functions for result in inlined(body_of(function), remaining)]

    with session():
        modules = [parse(case.text) for case in cases]
        functions = [module.body.operations[0] for module in modules]
        types = [Tensor.of(argument) for function in functions for argument in function.arguments]
        build_function(module := ir.Module.create(), "f", types, body).attributes[ONE_LAUNCH] = (
            ir.UnitAttr.get()
        )
        text = str(module)
    arguments = [case.arrays(pick(_SEEDS)) for case in cases]
    # LLVM shuffles some odd vectors, as of a rope on 20 columns, in scratch memory.
    with _unless_it_spills():
        results = list(machine.run(text, *itertools.chain(*arguments)))
    assert len({launch.kernel for launch in machine.launches}) <= 1, text
    for case, own in zip(cases, arguments):
        count = case.text.rpartition(" : ")[2].count("tensor<")
        assert_within_tolerance(case.text, own, [results.pop(0) for _ in range(count)])


def _is_one_kernel(case):
    """Whether a program is one kernel on rows of a static length."""
    with session():
        outline(module := parse(case.text), "fused")
        kernel, *others = module.body.operations
        is_static = all(Tensor.of(each).shape[-1:] != (None,) for each in kernel.arguments)
        return (
            len(others) == 1 and is_static and not any(op in case.text for op in ("_backward", "groupnorm"))
        )


EVERYWHERE = (
    programs_may_share_a_launch,
    special_values_match_the_reference,
    layouts_and_aliases_keep_the_bits,
    a_pinned_schedule_is_right_or_refused,
    every_stage_prints_parses_and_goes_on,
)


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("machines", nargs="+", type=Machine, help="cpu, gpu or AMD chips")
    arguments.add_argument("--seeds", nargs=2, type=int, default=(0, 100), metavar=("FIRST", "END"))
    options, failed = arguments.parse_args(), False
    for seed in range(*options.seeds):
        pick = random.Random(seed).choice
        machine = pick(options.machines)
        property_ = pick([*EVERYWHERE, *[default_schedules_need_no_scratch_memory] * machine.simulated])
        print(seed, machine, property_.__name__, end=" ", flush=True)
        try:
            property_(machine, pick)
            print("ok")
        except Refused:
            print("refused")
        except Exception:
            failed = True
            print(f"FAILED\n{traceback.format_exc(-2)}")
    return failed


if __name__ == "__main__":
    sys.exit(main())
