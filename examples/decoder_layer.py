"""A decode step of one Qwen3 layer, from unmodified PyTorch to gfx942 machine code: the end of `make demo`.

Our pass replaces the whole layer by kernel calls. Each kernel is written as a code object and runs in the AMD
simulator, on the results of the one before it, and the step's result is compared with eager PyTorch's.
"""

import sys
import warnings
from pathlib import Path

import torch
import transformers
from torch._dynamo.backends.common import aot_autograd

import norm_mlir
import norm_mlir.torch
from norm_mlir.tools import norm_compile

OUTPUT = Path(sys.argv[1] if len(sys.argv) > 1 else "build/demo")
TARGET, CONTEXT, MOST_LAUNCHES = "gfx942", 512, 7


class Simulating(torch.fx.Interpreter):
    """Runs a graph with its kernels in the simulator."""

    def call_function(self, target, args, kwargs):
        results = super().call_function(target, args, kwargs)
        if getattr(target, "namespace", None) == "norm_mlir":
            text, inputs, _ = args
            ((name, function),) = norm_mlir.compile(text, TARGET, simulate=True).items()
            for result in results:  # The CPU's kernel has laid them out. A cache is its own result.
                if not any(result is each for each in inputs):
                    result.fill_(torch.nan)
            function(*inputs, out=results)
            (source := OUTPUT / f"layer.{name}.mlir").write_text(text)
            binary = source.with_suffix(f".{TARGET}.hsaco")
            if norm_compile.main([str(source), f"--target={TARGET}", "-o", str(binary)]):
                sys.exit(1)
        return results


def simulated(module, _):
    norm_mlir.torch.InductorPass(take="all")(module.graph)
    return Simulating(module).run


def decode(model, layer):
    """Fills a cache with PyTorch, and returns what `layer` makes of one more token."""
    torch.manual_seed(1)
    cache = transformers.StaticCache(model.config, max_cache_len=CONTEXT)
    model(torch.randint(256, (1, CONTEXT - 12)), past_key_values=cache)
    x, position = torch.randn(1, 1, model.config.hidden_size).bfloat16() / 50, torch.tensor([[CONTEXT - 12]])
    mask = (torch.arange(CONTEXT) <= position)[None, None]
    return layer(x, mask, position_embeddings=model.rotary_emb(x, position), past_key_values=cache)


@torch.no_grad()
def main():
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen3Config(**sizes, head_dim=64, num_hidden_layers=1, vocab_size=256)
    model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    backend = aot_autograd(fw_compiler=simulated, keep_inference_input_mutations=True)
    OUTPUT.mkdir(parents=True, exist_ok=True)
    print(f"5. Decode one token with a Qwen3 layer, all in {TARGET} machine code, in the simulator")
    with norm_mlir.record_launches() as launches:
        found = decode(model, torch.compile(model.layers[0], backend=backend, fullgraph=True)).float()
    launches = [launch for launch in launches if launch.target == TARGET]
    for launch in launches:
        counts = f"{launch.counts.instructions:7} wave instructions, {launch.counts.bytes_read:7} bytes read"
        print(f"  {launch.kernel:56} {launch.grid:3} workgroups, {counts}")
    expected = decode(model, model.layers[0]).float()
    error = float((found - expected).norm() / expected.norm())
    ok = error < 0.02 and 0 < len(launches) <= MOST_LAUNCHES
    print(f"  {'ok' if ok else 'MISMATCH'}  {len(launches)} launches, {error:.2%} from PyTorch's result")
    print(f"  wrote each kernel's IR and code object to {OUTPUT}/layer.*")
    return 0 if ok else 1


if __name__ == "__main__":
    sys.exit(main())
