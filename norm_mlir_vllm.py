"""The entry point by which vLLM loads norm-mlir's plugin, which `NORM_VLLM=1` turns on.

vLLM calls every installed plugin in each of its processes. This module stands outside the package so that the
plugin, while it is off, does not import the compiler.
"""

import logging
import os
from importlib import metadata

VLLM = "0.36"
"""The release of vLLM that the plugin was made for. It relies on much that vLLM does not keep stable."""

logger = logging.getLogger("vllm.norm_mlir")
"""vLLM shows only the loggers under its own name."""

_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


def register() -> None:
    text = os.environ.get("NORM_VLLM", "")
    if text.lower() in _OFF:
        return
    if text.lower() not in _ON:
        raise ValueError(f"NORM_VLLM must be 1 or 0, but is '{text}'")
    if not (found := metadata.version("vllm")).startswith(f"{VLLM}."):
        logger.warning(
            "norm-mlir's plugin was made for vLLM %s, but this is %s, so it stays off", VLLM, found
        )
        return
    from norm_mlir.torch._vllm import install

    install()
