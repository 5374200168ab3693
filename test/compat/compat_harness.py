"""What the tests of the vLLM and FlashInfer drop-ins share."""

import torch

import norm_mlir

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def operands(device, shape=(2, 7, 128), dtype=BF16):
    """x, as a slice of wider rows; a residual; and a weight."""
    torch.manual_seed(0)
    *leading, length = shape
    x, residual, weight = (torch.randn(s).to(device, dtype) for s in ((*leading, 2 * length), shape, length))
    return x[..., :length], residual, weight


def row(device, *values, dtype=BF16):
    return torch.tensor([values], dtype=dtype, device=device)


def launched(function, *arguments, **keywords):
    """The result of a call that must be one launch."""
    with norm_mlir.record_launches() as launches:
        result = function(*arguments, **keywords)
    assert len(launches) == 1
    return result
