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
from fastkl_kernels.relay import add_up_kernel
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from fastkl.ops.step import tuning
from fastkl.ops.step.triton import TritonStep
from tests.ops.passes import PHASES, random_pass, random_sum


def compile_launch(kernel, arguments, capability):
    """Binds and specialises the arguments just as a launch does."""
    compiler = make_backend(target := GPUTarget("cuda", capability, 32))
    bind = create_function_from_signature(kernel.signature, kernel.params, compiler)
    bound, specialization, options = bind(**arguments)
    options, *source = kernel._pack_args(compiler, arguments, bound, specialization, options)
    return triton.compile(ASTSource(kernel, *source), target=target, options=vars(options))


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
        report[name] = describe(compile_launch(step_kernel, arguments, capability))
    tuning.blocks_for = lambda _: tuning.DEFAULT
    for bits in (None, 8, 4):
        work, args = random_sum(0, [torch.float32], bits, 2, shapes=[(64,)])
        prepared, one = TritonStep(*work[:3]), torch.ones(())
        (arguments,) = prepared.launches(work.args._replace(total=args.out))
        report[f"sum, stepping, {bits}"] = describe(
            compile_launch(step_kernel, arguments, capability)
        )
        forms = {"adding": args._replace(loss_scale=one, overflow=one)}
        if bits == 4:
            forms["holding"] = args._replace(out=None, received=(), squares=None)
            forms["held"] = args._replace(weights=(), squares=None)
        for form, each in forms.items():
            ((_, arguments),) = prepared.sum_launches(each)
            kernel = compile_launch(add_up_kernel, arguments, capability)
            report[f"sum, {form}, {bits}"] = describe(kernel)
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))
