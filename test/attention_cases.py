"""Attention programs for the tests: one function from arrays to IR, and seeded random combinations."""

import ml_dtypes
import numpy as np
from harness import BF16, assert_within_tolerance

from norm_mlir.dialect.types import ELEMENTS
from norm_mlir.passes.schedule.pins import Entry, Tuning
from norm_mlir.passes.targets import find_target

FP8 = (
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e5m2,
    ml_dtypes.float8_e4m3fnuz,
    ml_dtypes.float8_e5m2fnuz,
)
_NAMES = {element.dtype: name for name, element in ELEMENTS.items()}


def pinned(**pins):
    return Tuning.of([Entry(tuple(pins.items()))])


def has_matrix_unit(machine):
    return find_target(machine.target).matrix_unit is not None


def normal(generator, *shape, dtype=BF16):
    return generator.standard_normal(shape, np.float32).astype(dtype)


def qkv(batch=1, queries=1, keys=40, heads=4, kv_heads=2, size=32, dtype=BF16, seed=0):
    generator = np.random.default_rng(seed)
    shapes = {"q": (batch, queries, heads, size), **dict.fromkeys("kv", (batch, keys, kv_heads, size))}
    return {role: normal(generator, *shape, dtype=dtype) for role, shape in shapes.items()}


def program(arrays, attributes="", lse=False, static=False):
    """A function @f whose arguments are `arrays`, which are named by their roles."""

    def type_of(role, element=None, shape=None):
        shape = arrays[role].shape if shape is None else shape
        fixed = {"q": (2, 3), "k": (1, 2, 3) if "pages" in arrays else (2, 3)}.get(role.replace("v", "k"), ())
        broadcasts = role == "mask" or "scale" in role
        sizes = [
            n if static or axis in fixed or (broadcasts and n == 1) else "?" for axis, n in enumerate(shape)
        ]
        return f"tensor<{'x'.join([*map(str, sizes), element or _NAMES[arrays[role].dtype]])}>"

    lines, modifiers = [], []
    for role in arrays:
        if role not in ("q", "k", "v", "value_scale"):
            name, roles = ("scales", [role, "value_scale"]) if role == "key_scale" else (role, [role])
            operands, types = ", ".join(f"%{each}" for each in roles), ", ".join(map(type_of, roles))
            lines.append(f'%with_{name} = "norm.{name}"({operands}) : ({types}) -> !norm.modifier')
            modifiers.append(f"%with_{name}")
    results = ", ".join([type_of("q"), *[type_of("q", "f32", arrays["q"].shape[:3])] * lse])
    values, operands = "%out, %lse" if lse else "%out", ", ".join(["%q", "%k", "%v", *modifiers])
    types = ", ".join([*map(type_of, "qkv"), *["!norm.modifier"] * len(modifiers)])
    lines.append(f'{values} = "norm.attention"({operands}) {{{attributes}}} : ({types}) -> ({results})')
    arguments = ", ".join(f"%{role}: {type_of(role)}" for role in arrays)
    body = "\n  ".join(lines)
    return f"func.func @f({arguments}) -> ({results}) {{\n  {body}\n  return {values} : {results}\n}}"


def check(machine, arrays, attributes="", lse=True, static=False, **pins):
    """Runs attention, compares it with the reference, and returns its results."""
    text = program(arrays, attributes, lse, static)
    results = machine.run(text, *arrays.values(), tuning=pinned(**pins) if pins else None)
    assert machine.launches[0].kernel.endswith("_splits")
    assert_within_tolerance(text, list(arrays.values()), results)
    return results


def paged(arrays, page, generator, spare=2):
    """The same keys in shuffled pages. What no sequence owns is NaN, and K and V are views of one cache."""
    batch, keys, *row = arrays["k"].shape
    width = -(-keys // page)
    table = generator.permutation(batch * width + spare)[: batch * width].reshape(batch, width)
    cache = np.full((batch * width + spare, 2, row[0], page, row[1]), np.nan, arrays["k"].dtype)
    views = {role: cache[:, half].transpose(0, 2, 1, 3) for half, role in enumerate("kv")}
    for role, view in views.items():
        view[table[:, np.arange(keys) // page], np.arange(keys) % page] = arrays[role]
    lengths = arrays.get("lengths", np.full(batch, keys, np.int32))
    return arrays | views | {"pages": table.astype(np.int32), "lengths": lengths}


def random_case(seed, large=False):
    """Returns arrays, attributes and keyword arguments for `check`, for a random choice of features."""
    generator = np.random.default_rng(seed)

    def pick(*choices):
        return choices[generator.integers(len(choices))]

    def maybe(chance=0.3):
        return generator.random() < chance

    size, dtype = (
        pick(16, 32, 64, 80, 96, 128, 160, 16 * int(generator.integers(1, 17))),
        pick(BF16, np.float16),
    )
    kv_heads, group, batch = pick(1, 2, 3), pick(1, 1, 2, 4, 5, 8), pick(1, 2, 3)
    queries = pick(1, 1, 2, 3, 7, 17, 40, *[300] * large)
    keys = int(generator.integers(1, pick(20, 150, 3000 if large else 330)))
    arrays = qkv(batch, queries, keys, kv_heads * group, kv_heads, size, dtype, seed)
    if maybe():
        stored = pick(*FP8)
        arrays |= {role: arrays[role].astype(np.float32).astype(stored) for role in "kv"}
        shape = pick((), (1,), (kv_heads,))
        arrays |= {
            role: generator.uniform(0.5, 2, shape).astype(np.float32) for role in ("key_scale", "value_scale")
        }
    integers = pick(np.int32, np.int64)
    if maybe(0.5):
        arrays["lengths"] = generator.integers(0, keys + 1, batch).astype(integers)
        for role in "kv":
            arrays[role][np.arange(keys) >= arrays["lengths"][:, None]] = np.nan
    layout = pick("plain", "plain", "paged", "paged", "ragged")
    if layout == "paged":
        arrays = paged(arrays, page := pick(16, 16, 32, 24, 256), generator)
        keys = arrays["pages"].shape[1] * page
    elif layout == "ragged":
        arrays |= {role: arrays[role].reshape(1, -1, kv_heads, size) for role in "kv"}
        arrays["key_starts"] = (np.arange(batch + 1) * keys).astype(integers)
    if maybe():
        arrays["q"] = arrays["q"].reshape(1, -1, kv_heads * group, size)
        arrays["query_starts"] = np.sort(generator.integers(0, batch * queries + 1, batch + 1)).astype(
            integers
        )
    elif layout != "ragged" and maybe(0.5):
        shape = [pick(1, n) for n in (batch, kv_heads * group, queries)] + [keys]
        shown = (generator.random(shape) < pick(0.1, 0.7, 1)) & (np.arange(keys) < pick(keys, keys // 2))
        kind = pick(bool, dtype, np.float32)
        hidden = pick(-np.inf, float(ml_dtypes.finfo(np.float32 if kind is bool else kind).min))
        arrays["mask"] = (
            shown if kind is bool else np.where(shown, generator.random(shape), hidden).astype(kind)
        )
    if maybe():
        arrays["sinks"] = normal(generator, kv_heads * group, dtype=pick(np.float32, dtype))
    attributes = [pick("", "causal", "causal", f"ahead = {pick(0, 5)}")]
    attributes += [f"window = {pick(1, 7, 70)}"] * maybe() + ['align = "first"'] * maybe(0.15)
    attributes += [f"softcap = {pick(2.0, 30.0)} : f32"] * maybe() + [
        f"scale = {pick(0.3, -0.05)} : f32"
    ] * maybe()
    attributes += ['empty = "nan"'] * maybe(0.1)
    options = {"lse": maybe(0.6), "static": maybe()} | ({"split_keys": 128} if maybe() else {})
    return arrays, ", ".join(filter(None, attributes)), options
