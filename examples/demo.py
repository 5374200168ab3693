"""A Llama in, fused AMD kernels out: `make demo`.

Imports a small Llama through torch-mlir, fuses its norms, writes them as a gfx942 code object, and runs the
same kernels, on this machine and in the AMD simulator, on the activations of PyTorch's own forward pass.
"""

import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers

import norm_mlir

OUTPUT = Path(sys.argv[1] if len(sys.argv) > 1 else "build/demo")
HIDDEN = 2048


class Llama(torch.nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.LlamaConfig(
            hidden_size=HIDDEN,
            intermediate_size=256,
            num_hidden_layers=2,
            num_attention_heads=4,
            head_dim=64,
            vocab_size=256,
            use_cache=False,
        )
        self.model = transformers.LlamaModel(config)

    def forward(self, tokens):
        return self.model(tokens).last_hidden_state


@contextmanager
def step(title):
    print(title)
    start = time.perf_counter()
    yield
    print(f"  took {time.perf_counter() - start:.2f} s\n")


def command(name, *arguments):
    line = [sys.executable, "-m", f"norm_mlir.tools.{name}", *map(str, arguments)]
    return subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True).stdout


def eager_sites(model, tokens):
    """Each norm's name, weight, input and output in PyTorch, and the two terms of the add before it."""
    sites, branch = [], []
    for name, module in model.named_modules():
        if name.endswith("norm"):

            def record(module, inputs, y, name=name):
                terms = (branch.pop(), sites[-1]["x"]) if branch else ()
                sites.append({"name": name, "weight": module.weight, "x": inputs[0], "y": y, "terms": terms})

            module.register_forward_hook(record)
        elif name.endswith(("o_proj", "down_proj")):
            module.register_forward_hook(lambda module, inputs, output: branch.append(output))
    model(tokens)
    return sites


def compare(program, kernels, sites, device):
    """Runs each site's kernel, and gives whether all agree with PyTorch."""
    agreed = True
    for site, kernel in zip(sites, kernels, strict=True):
        operands = [tensor.to(device) for tensor in (*(site["terms"] or [site["x"]]), site["weight"])]
        results = program[kernel](*operands)
        y = (results[-1] if isinstance(results, tuple) else results).cpu()
        equal = (y == site["y"]).float().mean().item()
        # Where f32 noise tips one of Llama's two roundings, the result moves by a step or two of bf16.
        ok = equal >= 0.995 and torch.allclose(y.float(), site["y"].float(), rtol=2**-6, atol=0)
        print(f"  {'ok' if ok else 'MISMATCH'}  {site['name']:44} {equal:8.3%} bit-equal to PyTorch")
        agreed &= ok
    return agreed


def main():
    torch.manual_seed(0)
    model = Llama().to(torch.bfloat16).eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.normal_(1, 0.1)
    tokens = torch.randint(256, (2, 16))
    OUTPUT.mkdir(parents=True, exist_ok=True)
    raised, binary, manifest = (
        OUTPUT / "llama.mlir",
        OUTPUT / "llama.gfx942.hsaco",
        OUTPUT / "llama.gfx942.json",
    )

    with step("1. Import a 2-layer bf16 Llama through torch-mlir"):
        module = norm_mlir.torch.import_model(model, (tokens,))
        raised.write_text(text := str(module))
        norms, adds = text.count('"norm.rmsnorm"'), text.count('"norm.fused_add"')
        print(f"  found {norms} RMSNorm sites, {adds} with their residual add: {raised}")

    with step("2. Fuse them, and compile for gfx942 (MI300)"):
        kernels = re.findall(r"call @(\w+)", command("norm_opt", raised, "--norm-fuse"))
        print(f"  {len(kernels)} launches of {len(set(kernels))} distinct kernels\n")
        print(command("norm_compile", raised, "--target=gfx942", "--stats", "-o", binary))
        command("norm_compile", raised, "--target=gfx942", "--emit=manifest", "-o", manifest)
        print(f"  wrote {binary} ({binary.stat().st_size} bytes) and {manifest}")

    sites, here = eager_sites(model, tokens), "cuda" if torch.cuda.is_available() else "cpu"
    program = norm_mlir.compile(module, None if here == "cuda" else "cpu")
    with step(f"3. Run the same kernels on this machine ({program.target})"):
        agreed = compare(program, kernels, sites, here)
    with step("4. Run their gfx942 machine code in the simulator"):
        agreed &= compare(norm_mlir.compile(module, "gfx942", simulate=True), kernels, sites, "cpu")
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
