"""Decides whether a compiled result is eager PyTorch's.

A kernel may reorder f32 arithmetic, and a mutant may amplify that noise without bound. So the program also
runs with a little noise after each f32 op, and an element may stray as far as it does in those runs.
"""

import operator

import torch
import torch.nn.functional as F
from torch import fx

_NOISE = 2.0**-19
_PAIRS = 3
_NORMS = (F.rms_norm, torch.rms_norm, F.layer_norm)
_REDUCTIONS = ("mean", "sum", "var", "std")
_ARITHMETIC = {
    *("add", "sub", "mul", "truediv", "pow", "square", "sqrt", "rsqrt", "reciprocal", "linalg_vector_norm"),
    *_REDUCTIONS,
}
_FUNCTIONS = ("exp", "log", "tanh", "sigmoid", "silu", "gelu", "linear", "matmul")


def _leaves_f32(x):
    """1 for a row whose squares overflow f32, and -1 if they underflow. Both are documented differences."""
    squares = x.detach().double().square().sum(-1, keepdim=True)
    return (squares.isfinite() & (squares > 2.0**127)).int() - ((squares > 0) & (squares < 2.0**-120)).int()


class Noisy(fx.Interpreter):
    """Two runs with one seed and opposite signs have opposite noise, so one of them crosses a near tie."""

    def __init__(self, module, seed, sign):
        super().__init__(module)
        self.generator, self.sign = torch.Generator().manual_seed(seed), sign

    def noise(self, like):
        return self.sign * (2 * torch.rand(like.shape, generator=self.generator) - 1).to(like.device)

    def shaken(self, value, size=_NOISE):
        if not torch.is_tensor(value) or value.dtype not in (torch.float32, torch.float64):
            return value
        return value * (1 + size * self.noise(value))

    def run_node(self, node):
        if not node.op.startswith("call"):
            return super().run_node(node)
        name = getattr(node.target, "__name__", node.target)
        (first, *others), options = self.fetch_args_kwargs_from_env(node)
        result = super().run_node(node)
        if not torch.is_tensor(result):
            return result

        def again(*arguments):
            return getattr(self, node.op)(node.target, arguments, options)

        def wide(value):
            return value.float() if torch.is_tensor(value) and value.element_size() == 2 else value

        if node.target in _NORMS or name in (*_FUNCTIONS, *_REDUCTIONS):  # These compute in f32 inside.
            options = {key: wide(value) for key, value in options.items()}
            inside = self.shaken(again(self.shaken(wide(first)), *map(wide, others)))
            if name in ("gelu", "tanh"):  # 1 + tanh(x) cancels.
                inside = inside + _NOISE * self.noise(inside) * first.detach().nan_to_num(0, 0, 0).clamp(
                    -9, 9
                )
            if node.target in _NORMS and (overflows := _leaves_f32(first) > 0).any():
                # Autograd gives NaN there, so one run of each pair shows a gradient that is finite.
                tamed = again(torch.where(overflows, 1, wide(first)), *map(wide, others))
                inside = torch.where(overflows, torch.inf, tamed if self.sign < 0 else inside)
            result = inside.to(result.dtype)
        elif name == "_scaled_mm":
            rows = self.shaken(first.float()) @ others[0].float() * others[1] * others[2]
            result = rows.to(result.dtype)
        elif name in ("pow", "square") and self.sign < 0 and result.dtype == torch.float32:
            overflows = first.isfinite() & result.isinf()  # Autograd then multiplies infinity by zero.
            tamed = self.shaken(again(torch.where(overflows, 1, first), *others))
            result = torch.where(overflows, result.detach(), tamed)
        elif name == "linalg_vector_norm" and result.shape[:-1] == first.shape[:-1]:
            result = torch.where(_leaves_f32(first) < 0, torch.nan, self.shaken(result))
        elif name in _ARITHMETIC:
            result = self.shaken(result)
        elif name in ("maximum", "minimum") and result.is_floating_point():
            # Which of two zeros wins differs among PyTorch's own kernels.
            is_tie = (first == 0) & (others[0] == 0) & (first.signbit() != others[0].signbit())
            result = torch.where(is_tie & (result.signbit() != (self.sign < 0)), -result, result)
        elif name == "abs" and result.is_floating_point() and result.ndim:
            largest = result.amax(-1, keepdim=True).double()  # norm.quant takes a tiny amax for 0.
            result = torch.where((largest > 0) & (largest < 2.0**-100), torch.nan, result)
        elif name == "to" and first.is_floating_point() and not result.is_floating_point():
            limits = torch.iinfo(result.dtype)  # C++ leaves a cast out of this range undefined.
            is_defined = (first.double() > limits.min - 1) & (first.double() < limits.max + 1)
            inward = 128 * (limits.bits > 8)  # These stay far apart if they are cut to 8 bits later.
            result = torch.where(
                is_defined, result, limits.max - inward if self.sign > 0 else limits.min + inward
            )
        if result.requires_grad and result.element_size() > 1:
            # Autograd rounds the gradient of every 16-bit value, and a kernel rounds only its results.
            size = max(_NOISE, 2 * torch.finfo(result.dtype).eps)
            result = result.clone()
            result.register_hook(lambda g: g if g is None else self.shaken(g.double(), size).to(g.dtype))
        return result


def noisy_runs(module):
    return [Noisy(module, seed, sign).run for seed in range(_PAIRS) for sign in (1, -1)]


def difference(found, expected, noisy, is_gradient=False):
    """Describes how `found` differs from `expected` by more than the `noisy` results do, if it does."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"{found.dtype} of {tuple(found.shape)}, not {expected.dtype} of {tuple(expected.shape)}"
    step = torch.finfo(found.dtype).eps if is_gradient else 0
    found, expected, noisy = found.double(), expected.double(), torch.stack([each.double() for each in noisy])

    def distance(values):
        is_same = (values == expected) | (values.isnan() & expected.isnan())
        return torch.where(is_same, 0, (values - expected).abs().nan_to_num(torch.inf, torch.inf))

    allowed = 4 * distance(noisy).amax(0) + (2.0**-22 + step) * expected.nan_to_num(0, 0, 0).abs() + 2.0**-126
    if is_gradient:  # Its terms cancel, and a few runs may not show how large they were.
        allowed = (
            allowed + allowed.nan_to_num(0, 0, 0).mean(-1, keepdim=True) if allowed.ndim else 4 * allowed
        )
    wrong = distance(found) > allowed
    if is_gradient:  # Whether a sum of infinities is NaN depends on its order.
        wrong &= found.isfinite() | expected.isfinite()
    if not wrong.any():
        return None
    at = tuple(wrong.nonzero()[0].tolist())
    return f"{wrong.sum()} elements differ: at {at}, {found[at].item()} and not {expected[at].item()}"


def sharing(tensors):
    """For each tensor, the first of them that has the same memory."""
    addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [operator.indexOf(addresses, address) for address in addresses]
