"""The figures of docs/limits.md: how time grows with a model's depth, and memory with the number of calls."""

import argparse
import gc
import json
import os
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch
from tabulate import tabulate

import norm_mlir
import norm_mlir.torch
from norm_mlir.tools import norm_compile, norm_import

_LLAMA_3_8B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "dtype": "bfloat16",
}
_VARIANTS = Path(__file__).parents[1] / "test" / "inputs" / "variants.mlir"


def _seconds(main: Callable[[list[str]], int], *arguments: object) -> float:
    gc.collect()
    start = time.process_time()
    if main(list(map(str, arguments))):
        raise SystemExit(1)
    return time.process_time() - start


def _depth(layers: int) -> list[float]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps({**_LLAMA_3_8B, "num_hidden_layers": layers}))
        imported = _seconds(norm_import.main, folder, "-o", model := folder / "model.mlir")
        compiled = _seconds(norm_compile.main, model, "-o", folder / "model.hsaco")
        return [layers, model.stat().st_size / 1e6, imported, compiled]


def _growth(call: Callable[[], Any], calls: int) -> int:
    """In KiB, after a warm-up."""
    resident = []
    for count in (calls // 100, calls):
        for _ in range(count):
            call()
        gc.collect()
        resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize())
    return (resident[1] - resident[0]) // 1024


def _leaks(calls: int) -> list[tuple[str, int]]:
    function = norm_mlir.compile(_VARIANTS.read_text(), "cpu")["rmsnorm_add_dq"]
    x, weight = np.ones((1, 8192), ml_dtypes.bfloat16), np.ones(8192, ml_dtypes.bfloat16)
    rows, scale = torch.ones(1, 8192), torch.ones(8192)
    ways = {
        "a compiled function, on NumPy arrays": lambda: function(x, x, weight),
        "norm_mlir.torch.rms_norm": lambda: norm_mlir.torch.rms_norm(rows, scale, 1e-6, residual=rows),
    }
    return [(name, _growth(call, calls)) for name, call in ways.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="*", default=[32, 320])
    parser.add_argument("--calls", type=int, default=1_000_000)
    options = parser.parse_args()
    os.environ["NORM_CACHE_SIZE"] = "0"
    if options.calls:
        print(tabulate(_leaks(options.calls), [f"{options.calls} calls", "growth, KiB"]), flush=True)
    if options.layers:
        _depth(1)  # It pays for what is loaded once.
        headers = ["layers", "IR, MB", "import, CPU s", "compile, CPU s"]
        print(tabulate(map(_depth, options.layers), headers, floatfmt=".1f"))


if __name__ == "__main__":
    main()
