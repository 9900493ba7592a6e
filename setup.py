"""Builds fastkl._C. It includes no torch header, so one wheel serves every torch version."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("csrc")
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []
FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-fno-math-errno", "-Wall", *OPENMP]
# NVCC= builds without CUDA.
NVCC = shutil.which(os.environ.get("NVCC", "nvcc"))
CUDA_FLAGS = [
    *("-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden"),
    *(f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in (80, 86, 89, 90)),
    # Newer GPUs compile this as they load it.
    "-gencode=arch=compute_90,code=compute_90",
]


def instruction_sets() -> dict[str, list[str]]:
    if not sysconfig.get_platform().endswith("x86_64"):
        return {"baseline": []}
    avx2 = ["-mavx2", "-mfma", "-mf16c"]
    return {"baseline": [], "avx2": avx2, "avx512": [*avx2, "-mavx512f"]}


def objects_to_build() -> list[tuple[str, str, list[str]]]:
    """Each object's name, source and compiler command."""
    cxx = [
        *shlex.split(os.environ.get("CXX", "c++")),
        *FLAGS,
        *shlex.split(os.environ.get("CXXFLAGS", "")),
    ]
    objects = [
        (f"{kernel}_{name}", f"{kernel}.cpp", [*cxx, f"-DFASTKL_ISA={name}", *flags])
        for kernel in ("step", "relay", "aggregate")
        for name, flags in instruction_sets().items()
    ]
    module = [*cxx, "-DNDEBUG", f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    if NVCC:
        module.append("-DFASTKL_CUDA")
        objects.append(("aggregate_cuda", "aggregate.cu", [NVCC, *CUDA_FLAGS]))
    return [*objects, ("module", "module.cpp", module)]


def cuda_runtime() -> list[str]:
    """Linked statically, so that the module imports on a machine without a driver."""
    if not NVCC:
        return []
    # nvcc may be a wrapper, so only it knows where its libraries are.
    plan = subprocess.run([NVCC, "--dryrun", "a.o"], capture_output=True, text=True, check=True)
    folders = dict.fromkeys(re.findall(r'-L[^"\s]+', plan.stderr))
    return [*folders, "-lcudart_static", "-ldl", "-lrt", "-Wl,--exclude-libs,ALL"]


class NinjaBuild(build_ext):
    """Compiles in parallel with ninja, and leaves linking to setuptools."""

    def build_extension(self, extension: Extension) -> None:
        folder = Path(self.build_temp).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        objects = objects_to_build()
        with (folder / "build.ninja").open("w") as file:
            writer = ninja.Writer(file)
            line = "$compiler -MMD -MF $out.d -c $in -o $out"
            writer.rule("compile", line, depfile="$out.d", deps="gcc")
            for name, source, command in objects:
                variables = {"compiler": ninja.escape(shlex.join(command))}
                path = str((SOURCES / source).resolve())
                writer.build(f"{name}.o", "compile", path, variables=variables)
        subprocess.run([Path(ninja.BIN_DIR) / "ninja", "-C", folder], check=True)
        extension.extra_objects = [str(folder / f"{name}.o") for name, _, _ in objects]
        extension.extra_link_args = [*OPENMP, *cuda_runtime()]
        self.force = True
        super().build_extension(extension)


setup(
    ext_modules=[Extension("fastkl._C", sources=[], language="c++")],
    cmdclass={"build_ext": NinjaBuild},
    package_dir={"fastkl_kernels": "kernels/fastkl_kernels"},
)
