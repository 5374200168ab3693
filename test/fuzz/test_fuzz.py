"""A moment of fuzzing for each parser, and the inputs that longer runs have found."""

import struct

import fuzz_engine
import pytest
from fuzz_engine import Parser, attempt, fuzz
from fuzz_parsers import PARSERS

from norm_mlir import NormError

# Python's `re` warns of a set in a set.
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.mark.parametrize("name", PARSERS)
def test_only_norm_errors_come_out(name):
    parser = PARSERS[name]()
    assert {attempt(parser.parse, seed)[0] for seed in parser.seeds} == {"accepted"}
    executions = 20 if name in ("simulator-assembly", "ops") else 200
    report = fuzz(parser, 0, lambda report: report.executions < executions)
    assert not report.findings
    assert len(report.outcomes) > 3


def test_the_fuzzer_notices_exceptions_and_hangs(monkeypatch):
    def parse(text):
        while "loop" in text:
            pass
        return 1 / ("zero" not in text)

    monkeypatch.setattr(fuzz_engine, "_CPU_SECONDS_FOR_ONE", 0.02)
    report = fuzz(Parser(parse, ["a b"], ["loop", "zero"]), 0, lambda report: report.executions < 20)
    assert {"ZeroDivisionError", "_TooSlow"} == {finding.split()[0] for finding in report.findings}


def expecting(expression):
    return f"\n\n\nop // expected-remark-re {{{{{{{{{expression}}}}}}}}}"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("pipeline", "any(cse{a=\udc80})", "is not UTF-8"),
        ("pipeline", f"--norm-lower=alignment={'9' * 5000}", "more than 20 digits"),
        ("expectations", f"// expected-error @+{'9' * 5000} {{{{a}}}}", "at most 20 characters"),
        ("expectations", expecting("a{99999999999999999999}b"), "bad regular expression"),
        ("expectations", expecting("(?<=" * 2000), "bad regular expression"),
        ("expectations", expecting(".*" * 40 + "!"), "takes over 1 s"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_text_that_once_escaped(name, text, message):
    with pytest.raises(NormError, match=message):
        PARSERS[name]().parse(text)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (".kernarg_segment_size: 16", ".kernarg_segment_size: 4294967295", "the limit is 65536"),
        (".offset: 8, .size: 8", ".offset: 8, .size: 4294967295", "which do not hold"),
        ("fixed_size 1024", "fixed_size 4294967295", "bytes of LDS, but gfx942 has 65536"),
        (".symbol: k.kd", ".symbol: k", "bytes, not 64"),
        ("s_nop 1", f"v_mov_b32 v1, {'-' * 2000}1", "at most 500 characters"),
        (".rodata", ".rodata\n.zero 1 << 17", "plain number of at most 65536"),
        (".rodata", ".rodata\n.p2align 17", "plain number of at most 16"),
        ("s_nop 1", "s_nop \udc80", "cannot assemble"),
        (
            "[1,0,3,2] row_mask",
            "[1,0,3,2] row_mask\nv_pk_add_f16 v6, v4, v5 op_sel:[-1,1] neg_lo:/*",
            "it was killed",
        ),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_assembly_that_once_escaped(old, new, message):
    parser = PARSERS["simulator-assembly"]()
    with pytest.raises(NormError, match=message):
        parser.parse(parser.seeds[0].replace(old, new))


def test_binaries_that_once_escaped():
    parser = PARSERS["simulator-binary"]()
    (binary,) = parser.seeds
    with pytest.raises(NormError, match="unknown chip"):
        parser.parse(binary.replace(b"gfx942", b"gfx\x0042"))
    # Where the file has the note, which is the first section.
    at = struct.unpack_from("<Q", binary, 0x28)[0] + 64 + 24
    with pytest.raises(NormError, match="not a linked AMD code object"):
        parser.parse(binary[:at] + b"\xff" * 8 + binary[at + 8 :])
