"""Fuzzes one of the parsers that we wrote: python test/fuzz/fuzz_parsers.py NAME --minutes 10"""

import argparse
import contextlib
import functools
import os
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from fuzz_engine import Parser, cpu_seconds, fuzz

from norm_mlir import NormError
from norm_mlir import _pipeline as pipeline
from norm_mlir._pipeline import PASSES
from norm_mlir._simulator import load
from norm_mlir.dialect import ops
from norm_mlir.dialect.context import parse as parse_ir
from norm_mlir.dialect.context import session
from norm_mlir.dialect.diagnostics import UNNAMED, Diagnostic, Source
from norm_mlir.dialect.untrusted_ir import admit
from norm_mlir.lowering.backends import toolchain
from norm_mlir.lowering.backends.amd.assembly import parse_kernels
from norm_mlir.lowering.pipeline.stages import build
from norm_mlir.passes.kernels import require_kernels
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.passes.schedule.pins import PINNABLE
from norm_mlir.passes.schedule.tuning_file import as_tuning, to_yaml
from norm_mlir.tools.opt.expectations import mismatches

_TESTS = Path(__file__).parents[1]
sys.path += [str(_TESTS), str(_TESTS / "simulator")]

import op_reference  # noqa: E402
import sim_harness  # noqa: E402


def _pipeline_text():
    def parse(text):
        with session():
            if not text.startswith("--"):
                return min(len(pipeline.from_text(text)), 9)
            name, _, options = text[2:].partition("=")
            return pipeline.is_pass(name) and type(pipeline.from_flag(name, options))

    seeds = [
        "builtin.module(norm-fuse,func.func(norm-decompose,cse),norm-schedule{target=gfx942 row-length=8})",
        "any(canonicalize{max-iterations=3 region-simplify=normal top-down=false},any(cse))",
        "builtin.module(gpu.module(convert-gpu-to-rocdl{chipset=gfx942}), norm-lower{target='sm_90'})",
        'builtin.module(inline{default-pipeline="cse" op-pipelines={func.func(cse)}},symbol-dce)',
        "builtin.module(func.func(affine-loop-tile{tile-sizes=4,8}),composite-fixed-point-pass{pipeline=cse})",
        "--norm-lower=target=sm_90,alignment=16",
        "--canonicalize=max-iterations=1 disable-patterns=a,b",
        "--affine-loop-unroll=unroll-factor=4",
    ]
    words = "any( func.func( builtin.module( ) , { } = ' \" {} () true help cse -- \\"
    return Parser(parse, seeds, [*words.split() * 2, " ", *PASSES])


def _expected_diagnostics():
    note = Diagnostic("note", "defined here", UNNAMED, 1, 1)
    reported = [
        Diagnostic(
            "error", "'norm.quant' op needs a scale of tensor<?x64xf32>, not 3", UNNAMED, 2, 3, (note,)
        ),
        Diagnostic("remark", "fused 3 ops, " + "and so on, " * 8, UNNAMED, 4, 1),
        Diagnostic("warning", "from nowhere"),
    ]

    def parse(text):
        problems = mismatches(text, reported)
        return [problem.render(Source("a", text)).split()[2] for problem in problems[:5]]

    seeds = [
        "// expected-error @+1 {{needs a scale}}\n%q = op // expected-note@-1 {{defined here}}\n",
        "// expected-error-re @below {{op needs {{.*}} of tensor<{{[?0-9x]+}}f32>}}\n%q = op\n",
        "\n\n\nop\n// expected-remark-re @above {{fused {{\\d+}} ops, {{(\\w+ )+}}on}}\n",
        "// expected-warning @unknown {{nowhere}}\n// expected-remark-re@+2 {{{{(.*,)(a|n|.)}}}}",
    ]
    words = (
        r"{{ }} -re @ @+ @below @above expected-error ( ) * + ? .* )* )+ | [ ] [[ {2} {1,9} (?i) (?a) (?u)"
    )
    rarer = r"(?P<a> (?<= (?# \ \1 \N{ -- $"
    return Parser(parse, seeds, [*words.split(), *rarer.split(), " ", "\n"])


def _tuning_files():
    folder = tempfile.TemporaryDirectory()

    def parse(text):
        path = Path(folder.name, "tuning.yaml")
        path.write_bytes(text.encode(("utf-8", "utf-8-sig", "utf-16")[len(text) % 3], "surrogatepass"))
        tuning = as_tuning(path)
        path.write_text(to_yaml(tuning), "utf-8")
        try:
            assert as_tuning(path) == tuning
        except NormError as error:
            raise AssertionError("cannot read back what was written") from error
        return len(tuning.narrowed("gfx942", 8, 8192).entries), min(len(tuning.entries), 9)

    seeds = [
        (_TESTS / "passes" / "tuning.yaml").read_text(),
        (_TESTS / "compatibility" / "samples" / "0.2" / "tuning.yaml").read_text(),
        "tuning: &a {resident: yes, cache_hint: stream}\nkernels:\n- {shape: '?x64', tuning: *a}\n",
        '%YAML 1.1\n---\nkernels:\n- note: |\n    a\n  target: "gfx\\x3942"\n  tuning: {chunks: !!int 2}',
    ]
    words = r"[ ] { } &a *a ! !!python/name:len <<: ? | > |9 --- ... %TAG !<%ff> ~ \ud800 \Uffffffff 1e3"
    keys = [f"{key}: " for key in (*PINNABLE, "tuning", "kernels", "target", "kernel", "shape", "note")]
    return Parser(parse, seeds, [*words.split() * 2, "- ", ": ", "? ", "  ", "\n", *keys])


def _ops():
    """Fuzzes the ops' verifiers, and lowers each program that they accept to LLVM IR."""

    def parse(text):
        target = ("cpu", "gfx942", "gfx1100", "sm_90")[len(text) % 4]
        with session():
            module = parse_ir(admit(text)[0])
            require_kernels(module.operation)
            return [each.name for each in build(module, ScheduleOptions(target), "llvm").interfaces]

    examples = (text for text in op_reference.examples() if re.search(r'"(.*?)"', text)[1] in _LAYER_OPS)
    aliases, *functions = (_TESTS / "compatibility/samples/0.2/source.mlir").read_text().split("func.func")
    seeds = [*map(op_reference.as_function, examples), *(f"{aliases}func.func{each}" for each in functions)]
    seeds.append((_TESTS / "inputs" / "attention.mlir").read_text().partition("\n")[2])
    sizes = "0 1 2 3 5 7 8 16 17 24 32 48 80 100 129 272 1000 65536 16777217 2147483648"
    return Parser(
        parse, seeds, [*sizes.split(), "?", "x", "xf", "xbf", "xi", "xui", "f", "i"], everywhere=0.7
    )


_LAYER_OPS = {op.OPERATION_NAME for op in ops.LAYER_OPS}
_BODIES = {
    "gfx942": """
        global_load_dword v1, v30, s[20:21] offset:4
        s_waitcnt vmcnt(0)
        v_cmp_gt_u32 vcc, 9, v0
        s_and_saveexec_b64 s[2:3], vcc
        s_cbranch_execz .Lend
        v_fma_f32 v2, -v1, |v1|, 0.5 clamp
        s_nop 1
        v_add_f32_dpp v2, v2, v2 quad_perm:[1,0,3,2] row_mask:0xf bank_mask:0xf
        .Lend:
        s_mov_b64 exec, s[2:3]
        v_cvt_f32_f16_sdwa v3, v1 dst_sel:DWORD dst_unused:UNUSED_PAD src0_sel:WORD_1
        ds_write_b32 v30, v3
        s_waitcnt lgkmcnt(0)
        s_barrier
        ds_swizzle_b32 v4, v1 offset:swizzle(SWAP,16)
        s_waitcnt 0
        v_mov_b32 v0, v4
        s_nop 2
        v_mfma_f32_16x16x16_bf16 v[4:7], v[0:1], v[0:1], 0
        s_nop 7
        global_store_dword v30, v4, s[22:23] nt
    """,
    "gfx1201": """
        global_load_b64 v[2:3], v30, s[20:21]
        s_wait_loadcnt 0x0
        s_mov_b32 s4, 3
        .Lloop:
        v_dual_mul_f32 v4, v2, v2 :: v_dual_mov_b32 v5, v3
        s_delay_alu instid0(VALU_DEP_1)
        v_pk_add_f16 v6, v4, v5 op_sel:[0,1] neg_lo:[1,0]
        v_add_f32_dpp v4, v4, v4 row_xmask:4
        s_sub_co_i32 s4, s4, 1
        s_cmp_lg_u32 s4, 0
        s_cbranch_scc1 .Lloop
        v_wmma_f32_16x16x16_f16 v[8:15], v[2:5], v[2:5], 0
        ds_store_2addr_b32 v30, v4, v5 offset1:64
        s_wait_dscnt 0
        s_barrier_signal -1
        s_barrier_wait -1
        global_store_b32 v30, v6, s[22:23] th:TH_STORE_NT
    """,
}
_assemble = functools.lru_cache(16)(toolchain.assemble)


def _load_and_launch(binary, text):
    with mock.patch.object(toolchain, "assemble", _assemble):
        code = load(binary, text)
    x, y = np.arange(256, dtype=np.uint32), np.zeros(256, np.uint32)
    return [sim_harness.launch(code, name, x, y, instruction_limit=500).waves for name in code.kernels]


def _simulator_assembly():
    """The text is mutated, and the binary is what the assembler makes of it."""
    texts = {chip: sim_harness.module(chip, {"k": body}) for chip, body in _BODIES.items()}

    def parse(text):
        chip = "gfx1201" if "gfx1201" in text else "gfx942"
        parse_kernels(text, set())  # The loader too refuses a huge fill before the assembler can make it.
        return _load_and_launch(_assemble(text, chip), text)

    words = '/* */ ; // # " k: .L: - | + ( ) [ ] v s a ttmp vcc exec m0 null off scc _e64 0x 0b1 1.0 .l'
    lines = [
        ".long 0",
        ".set a, 1",
        ".text",
        ".p2align 4",
        ".rept 2\n.endr",
        ".fill 3, 4, 0",
        "s_endpgm",
        "s_branch k",
        "a = 1",
    ]
    return Parser(parse, list(texts.values()), [*words.split(), " ", ",", *(f"\n{line}\n" for line in lines)])


def _simulator_binary():
    """The binary is mutated, and the text stays."""
    text = sim_harness.module("gfx942", {"k": _BODIES["gfx942"]})
    return Parser(lambda binary: _load_and_launch(binary, text), [_assemble(text, "gfx942")])


PARSERS = {
    "pipeline": _pipeline_text,
    "expectations": _expected_diagnostics,
    "tuning": _tuning_files,
    "ops": _ops,
    "simulator-assembly": _simulator_assembly,
    "simulator-binary": _simulator_binary,
}


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("name", choices=PARSERS)
    arguments.add_argument("--minutes", type=float, default=10, help="of CPU time")
    arguments.add_argument("--seed", type=int, default=0)
    arguments.add_argument(
        "--last", default=os.devnull, help="a file for the latest input, in case of a crash"
    )
    options = arguments.parse_args()
    parser, start, shown = PARSERS[options.name](), cpu_seconds(), set()

    def goes_on(report):
        for finding in report.findings.keys() - shown:
            shown.add(finding)
            print(f"{finding}\n  {report.findings[finding]!a}", flush=True)
        return cpu_seconds() - start < 60 * options.minutes

    with open(options.last, "wb", buffering=0) as last:

        def note(given):
            with contextlib.suppress(OSError):
                last.truncate(last.seek(0))
                last.write(ascii(given).encode())

        report = fuzz(parser, options.seed, goes_on, note)
    print(
        f"{options.name}: {(cpu_seconds() - start) / 60:.1f} CPU minutes, {report.executions} executions, "
        f"{report.accepted} accepted, {len(report.outcomes)} outcomes, {len(report.findings)} findings"
    )
    return bool(report.findings)


if __name__ == "__main__":
    sys.exit(main())
