"""Runs each execution test on the CPU, on this machine's GPU if it has one, and in the simulator."""

import os
import random
import tempfile
import zlib

import pytest
from harness import CHIPS, Machine, gpu_target

from norm_mlir.lowering import environment


def pytest_addoption(parser):
    parser.addoption(
        "--all-chips", action="store_true", help="simulate every AMD chip, not one for each test"
    )
    parser.addoption("--chip-seed", default="0", help="decides which chip simulates which test")
    parser.addoption("--machines", help="a comma-separated choice of cpu, gpu and the AMD chips")


def pytest_configure(config):
    """The run has a cache of its own, which its workers and subprocesses inherit, and inserts nothing."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="norm-mlir-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["NORM_CACHE_DIR"] = folder.name
        for variable in ("NORM_CACHE_SIZE", *environment.inspection()):
            os.environ.pop(variable, None)


def pytest_generate_tests(metafunc):
    if "machine" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("machines")
        names = chosen.split(",") if chosen else ["cpu", *(["gpu"] if gpu_target() else []), *CHIPS]
        metafunc.parametrize("machine", list(map(Machine, names)), ids=str)
    if "simulated" in metafunc.fixturenames:
        metafunc.parametrize("simulated", list(map(Machine, CHIPS)), ids=str)


def pytest_collection_modifyitems(config, items):
    if config.getoption("all_chips") or config.getoption("machines"):
        return

    seed = config.getoption("chip_seed")

    def is_sampled(item):
        if item.get_closest_marker("sampled") and random.Random(item.nodeid + seed).random() < 0.5:
            return False
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        machine = parameters.get("machine") or parameters.get("simulated")
        if not isinstance(machine, Machine) or not machine.simulated:
            return True
        test = item.nodeid.replace(machine.name, "") + seed
        return CHIPS[zlib.crc32(test.encode()) % len(CHIPS)] == machine.name

    config.hook.pytest_deselected(items=[item for item in items if not is_sampled(item)])
    items[:] = filter(is_sampled, items)


@pytest.fixture
def command(capsys):
    """Runs a command's `main` in this process, and gives its status, output and errors."""

    def run(tool, *arguments):
        status = tool.main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return run
