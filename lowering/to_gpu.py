"""The --norm-to-gpu pass, which turns vector kernels into `gpu.func` ops that one thread runs."""

from norm_mlir.dialect.bindings import gpu, ir
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.rewriting import before
from norm_mlir.lowering.kernel_module import TARGET, expect, functions_of
from norm_mlir.lowering.kinds import keep_kind, kind_of
from norm_mlir.passes.base import Pass, tidy


class ToGPU(Pass):
    """Spread rows over workgroups, and each chunk over the threads of its row.

    Needs the output of --norm-to-vector for a GPU target. Leaves a `gpu.module` in which a vector is one
    thread's share, and a reduction climbs from the thread through the wave to the workgroup.
    """

    name = "norm-to-gpu"

    def rewrite(self, op: ir.OpView) -> None:
        for module, target in expect(op, self.name, "func.func", lambda target: target.is_gpu):
            if module == op:
                raise IRError.at(op, f"--{self.name} replaces the kernels' module, so put it inside another")
            with before(module):
                lowered = gpu.GPUModuleOp(module.attributes.get("sym_name", "kernels"))
            lowered.attributes[TARGET] = module.attributes[TARGET]
            block = lowered.regions[0].blocks.append()
            for function in functions_of(module):
                with ir.InsertionPoint(block), function.location:
                    keep_kind(function, kind_of(function).distribute(function, target))
            module.operation.erase()
            tidy(lowered)
