# ruff: noqa: F821  (lit supplies `config` and `lit_config`)
import os
import sys

import lit.formats

config.name = "norm"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.excludes = ["inputs", "samples"]
config.test_source_root = os.path.dirname(__file__)
default_output = os.path.join(os.path.dirname(config.test_source_root), "build", "lit")
config.test_exec_root = lit_config.params.get("output", default_output)

# The commands and FileCheck sit beside the interpreter that runs lit.
config.environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
# This checkout is tested, even if another one is installed.
config.environment["PYTHONPATH"] = os.path.dirname(os.path.abspath(config.test_source_root))
config.environment["NORM_CACHE_SIZE"] = "0"  # The user's cache is neither read nor written.
config.substitutions += [
    ("%variants", os.path.join(config.test_source_root, "inputs", "variants.mlir")),
    ("%attention", os.path.join(config.test_source_root, "inputs", "attention.mlir")),
    # Unlike `not`, this insists on the status 1, which a crash would not give.
    ("%fails", """sh -c '"$@"; test $? -eq 1' fails"""),
]
