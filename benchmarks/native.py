"""Builds a benchmark's C++ pass for this CPU, with the compiler that CXX names, or else c++."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

_FLAGS = ["-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
# GCC's code for AMD's Zen 3 is a third slower than its generic code.
_FLAGS += ["-mtune=generic"]


@functools.cache
def compiled_pass(name: str, *flags: str) -> Callable[..., float]:
    """The function of that name in the file of that name, which returns the loss."""
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    source = Path(__file__).with_name(f"{name}.cpp")
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, f"{name}.so")
        command = [*compiler, *_FLAGS, *flags, str(source), "-o", str(built)]
        try:
            subprocess.run(command, check=True, capture_output=True, text=True)
        except (OSError, subprocess.CalledProcessError) as error:
            reason = getattr(error, "stderr", error)
            raise ValueError(f"can't build the C++ pass: {reason}") from error
        function = getattr(ctypes.CDLL(str(built)), name)
    function.restype = ctypes.c_float
    return function
