"""Linear layers and the row programs round them meet the reference, in one launch, on every target."""

import random

import numpy as np
import pytest
from harness import assert_within_tolerance, fenced, one_op, same_bits, spread
from linear_cases import PROGRAMS, Layer, case

from norm_mlir import NormError
from norm_mlir.dialect import ops
from norm_mlir.dialect.building import RowBuilder, build_op
from norm_mlir.dialect.types import BF16, E4M3, F16, F32, I8, Tensor
from norm_mlir.passes.schedule.pins import Entry, Tuning
from norm_mlir.passes.targets import find_target

SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def needs_a_matrix_unit(machine):
    if find_target(machine.target).matrix_unit is None:
        with pytest.raises(NormError, match="no matrix unit"):
            machine.run(*_flat(case("plain", 1, 64, 16)))
        pytest.skip("the chip has no matrix unit, and says so")


def _flat(built):
    return built[0], *built[1]


def pinned(**pins):
    return Tuning((Entry(tuple(pins.items())),))


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_program_is_one_launch(machine, name):
    machine.check(*_flat(case(name, 3, 384, 40)))
    assert machine.target == "cpu" or len(machine.launches) == 1


@pytest.mark.parametrize(
    ("rows", "k", "n"), [(1, 1, 1), (2, 7, 3), (17, 100, 17), (5, 333, 1), (16, 2120, 16), ((2, 3), 64, 33)]
)
def test_any_sizes(machine, rows, k, n):
    machine.check(*_flat(case("biased" if k < 300 else "gate_up", rows, k, n)))


@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(seed, marks=SLOW) for seed in range(2, 60))])
def test_drawn_cases(machine, seed):
    draw = random.Random(seed)
    k = draw.choice(
        (draw.randint(1, 70), 8 * draw.randint(1, 300), 64 * draw.randint(1, 40), draw.randint(1, 2000))
    )
    rows = draw.choice((1, 1, 2, draw.randint(1, 40), (2, draw.randint(1, 4))))
    # An f16 weight this small has subnormals, which gfx90a's matrix unit flushes.
    element = draw.choice((BF16, BF16 if machine.target == "gfx90a" else F16))
    options = {"element": element, "dynamic": draw.random() < 0.5, "seed": seed}
    machine.check(*_flat(case(draw.choice(list(PROGRAMS)), rows, k, draw.randint(1, 70), **options)))


def drawn_graph(f, draw):
    """Square weights make every value fit every op, so that fusion meets all the ways to connect them."""
    rows, values, weights = RowBuilder((*f.leading, 32)), [f.x(32), f.linear(f.x(32), 32)], []

    def pick():
        return draw.choice(values[-draw.choice((1, 3, 99)) :])

    for _ in range(draw.randint(3, 9)):
        kind = draw.choice(("linear", "linear", "sibling", "sibling", "norm", "add", "gate", "quant"))
        if kind in ("linear", "sibling"):
            weights.append(draw.choice(weights) if kind == "sibling" and weights else pick())
            values.append(f.linear(weights[-1], 32, bias=draw.random() < 0.3))
        elif kind == "quant":
            codes, scale = f.quant(pick(), I8)
            values.append(f.scaled(codes, 32, I8, scale))
        elif kind == "gate":
            values.append(rows.apply("arith.mulf", values[-1], pick(), element=BF16))
        else:
            values.append(f.norm(pick()) if kind == "norm" else f.add(pick(), pick()))
    return [*(each for each in values[1:-1] if draw.random() < 0.4), f.linear(values[-1], 32)]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=SLOW) for seed in range(1, 40))])
def test_drawn_graphs_are_cut_into_right_kernels(machine, seed):
    text, arguments = Layer(2, dynamic=seed % 2, seed=seed).build(
        lambda f: drawn_graph(f, random.Random(seed))
    )
    assert_within_tolerance(text, arguments, machine.run(text, *arguments))


def test_dynamic_weights(machine):
    text = one_op("linear", ["?x?xbf16", "?x?xbf16", "?xf32"], ["?x?xf32"])
    for k, n in ((128, 16), (128, 21), (40, 5)):
        _, (x, weight, bias) = case("biased", 2, k, n)
        machine.check(text, x, weight, bias.astype(np.float32))
    with pytest.raises(NormError, match=r"argument 1 \(weight\) must have shape 5x40 .* but has 5x39"):
        machine.run(text, x, weight[:, 1:], bias.astype(np.float32))
    with pytest.raises(NormError, match=r"argument 2 \(bias\) must have shape 5 .* but has 4"):
        machine.run(text, x, weight, bias[1:].astype(np.float32))
    assert machine.run(text, x[:0], weight, bias.astype(np.float32))[0].shape == (0, 5)


def test_a_row_has_the_same_bits_in_any_batch(machine):
    def body(f):
        return [f.linear(f.norm(f.x(2304)), 16, result=F32)]

    text, (x, *others) = Layer(19).build(body)
    (whole,) = machine.run(text, x, *others)
    for rows in (slice(18, 19), slice(3, 6)):
        assert same_bits(machine.run(text, x[rows], *others), [whole[rows]])


def test_views_are_read_where_they_lie(machine):
    text, arguments = case("projection", 3, 256, 24)
    expected = machine.run(text, *arguments)
    views = [spread(each, 1, 2) for each in arguments]
    assert same_bits(machine.run(text, *views), expected)
    assert machine.name == "gpu" or views[1].ctypes.data in machine.launches[0].arguments
    views[1][...] *= 2
    assert_within_tolerance(text, views, machine.run(text, *views))


@pytest.mark.parametrize("at_end", [False, True])
def test_nothing_is_touched_outside_the_tensors(machine, at_end):
    text, arguments = case("qkv", 3, 200, 19)
    machine.check(text, *(fenced(each, at_end) for each in arguments))


def test_a_wide_siblings_workgroups_stay_inside_a_narrow_ones_bias(machine):
    def body(f):
        x = f.x(64)
        return [f.linear(x, width, bias=True) for width in (3, 70)]

    text, arguments = Layer(2).build(body)
    machine.check(text, *(fenced(each, True) for each in arguments))


def test_the_result_may_overwrite_x_and_the_residual(machine):
    def body(f):
        return [f.add(f.linear(x := f.x(64), 64), x)]

    text, (x, weight) = Layer(2).build(body)
    expected = machine.run(text, x, weight)
    assert same_bits(machine.run(text, x, weight, out=x), expected) and same_bits([x], expected)


def test_special_values_reach_only_their_row_and_column(machine):
    text, (x, weight) = case("plain", 3, 200, 19)
    x[0, 199], weight[18, 0], weight[3, 195] = np.nan, np.inf, -np.inf
    (y,) = machine.check(text, x, weight)
    assert np.isnan(y[0]).all() and np.isinf(y[1:, [3, 18]]).all() and np.isfinite(y[1:]).sum() == 34


def test_a_nan_is_not_hidden_by_a_quantiser_before_the_product(machine):
    text, (x, *others) = case("fp8", 2, 128, 16)
    x[1, 5] = np.nan
    y, _, scale = machine.check(text, x, *others)
    assert np.isnan(y[1]).all() and np.isnan(scale[1]) and np.isfinite(y[0]).all()


def test_the_norm_is_rounded_before_the_product(machine):
    def body(f):
        y = f.norm(f.x(128))
        return [y, f.linear(y, 16, result=F32)]

    text, arguments = Layer(2).build(body)
    y, product = machine.run(text, *arguments)
    assert len({launch.kernel for launch in machine.launches}) == 1
    exact = y.astype(np.float64) @ arguments[-1].astype(np.float64).T
    assert np.abs(product - exact).max() < 1e-5


def test_an_epilogue_may_quantise_and_read_what_rows_share(machine):
    def body(f):
        y, rows = f.linear(f.x(64), 48), RowBuilder((2, 3, 48))
        gated = rows.apply("arith.mulf", y, rows.spread(f.argument((2, 1, 48))), element=BF16)
        scale = f.argument((), F32, scale=0, mean=0.01)
        return build_op(ops.QuantStatic, [gated, scale], [Tensor((2, 3, 48), E4M3)], {})

    machine.check(*_flat(Layer((2, 3), dynamic=False).build(body)))


@pytest.mark.parametrize(
    "pins", [{"tile_columns": 32, "wave_depth": 32, "panel_steps": 1}, {"wave_depth": 512, "warm_steps": 0}]
)
def test_pinned_schedules(machine, pins):
    if machine.name.startswith("gfx1"):  # A longer step spills on RDNA, which the simulator cannot run.
        pins = pins | {"wave_depth": min(pins["wave_depth"], 128)}
    text, arguments = case("add_layernorm", 2, 600, 40)
    assert_within_tolerance(text, arguments, machine.run(text, *arguments, tuning=pinned(**pins)))
    tiles = sum(launch.rows for launch in machine.launches)
    assert tiles == (2 if "tile_columns" in pins else 3)


@pytest.mark.parametrize(("rows", "k"), [(1, 512), (19, 333)])
def test_waves_may_load_a_plain_x_themselves_with_the_same_bits(machine, rows, k):
    text, arguments = case("biased", rows, k, 24)
    direct, staged = (machine.run(text, *arguments, tuning=pinned(panel_steps=n)) for n in (0, 1))
    assert_within_tolerance(text, arguments, direct)
    assert all(map(same_bits, direct, staged))
