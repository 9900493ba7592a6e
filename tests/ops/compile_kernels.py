"""Compiles every phase for a GPU that need not be there, and prints what came out as JSON.

It runs as a process of its own, because a process that interprets kernels can't compile them.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from fastkl_kernels.driver import step_kernel
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from fastkl.ops.step import tuning
from fastkl.ops.step.triton import TritonStep
from tests.ops.passes import PHASES, random_pass


def compile_launch(arguments, target):
    """Binds and specialises the arguments just as a launch does."""
    compiler = make_backend(target)
    bind = create_function_from_signature(step_kernel.signature, step_kernel.params, compiler)
    bound, specialization, options = bind(**arguments)
    options, *source = step_kernel._pack_args(compiler, arguments, bound, specialization, options)
    return triton.compile(ASTSource(step_kernel, *source), target=target, options=vars(options))


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    wide = r"\.global[.\w:]*\.(?:v4\.b32|v2\.b64)"
    ptx = kernel.asm["ptx"]
    return {
        "registers": found["REG"],
        "spilled": found["STACK"] + found["LOCAL"],
        "wide loads": len(re.findall("ld" + wide, ptx)),
        "wide stores": len(re.findall("st" + wide, ptx)),
    }


def main(capability):
    cases = {name: (phase, torch.float32, torch.float32) for name, phase in PHASES.items()}
    phase = PHASES["expectation-2"]
    cases["alone"] = cases["expectation-2"]
    cases["bfloat16"] = phase, torch.bfloat16, torch.bfloat16
    cases["float16"] = phase, torch.float16, torch.float32
    cases["float64"] = phase, torch.float64, torch.float64
    tuned = {f"blocks of {b.elements} by {b.warps}": b for b in tuning.CANDIDATES[1:]}
    cases |= dict.fromkeys(tuned, (phase, torch.float32, torch.float32))
    report = {}
    for name, (phase, dtype, sent_as) in cases.items():
        tuning.blocks_for = lambda _, name=name: tuned.get(name, tuning.DEFAULT)
        work = random_pass(phase, 0, [dtype], 2, shapes=[(64,)], moments=True, sent_as=sent_as)
        args = work.args
        if name == "float16":
            one = torch.ones(())
            scalars = [each._replace(lr=one) for each in args.scalars]
            args = args._replace(scalars=scalars, loss_scale=one, overflow=one)
        if name == "alone":
            args = args._replace(inbox=None, outbox=None)
        (arguments,) = TritonStep(*work[:3]).launches(args)
        report[name] = describe(compile_launch(arguments, GPUTarget("cuda", capability, 32)))
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))
