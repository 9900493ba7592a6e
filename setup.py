"""Builds fastkl._C. It includes no torch header, so one wheel serves every torch version."""

import os
import shlex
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


def objects_to_build() -> list[tuple[str, str, list[str]]]:
    """Each object's name, source and own flags. The step is built once per instruction set."""
    objects = [
        ("module", "module.cpp", []),
        ("step_baseline", "step.cpp", ["-DFASTKL_ISA=baseline"]),
    ]
    if sysconfig.get_platform().endswith("x86_64"):
        avx2 = ["-mavx2", "-mfma", "-mf16c"]
        objects.append(("step_avx2", "step.cpp", ["-DFASTKL_ISA=avx2", *avx2]))
        objects.append(("step_avx512", "step.cpp", ["-DFASTKL_ISA=avx512", *avx2, "-mavx512f"]))
    return objects


class NinjaBuild(build_ext):
    """Compiles in parallel with ninja, and leaves linking to setuptools."""

    def build_extension(self, extension: Extension) -> None:
        folder = Path(self.build_temp).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        command = [
            *shlex.split(os.environ.get("CXX", "c++")),
            *FLAGS,
            *shlex.split(os.environ.get("CXXFLAGS", "")),
            f"-I{pybind11.get_include()}",
            f"-I{sysconfig.get_path('include')}",
        ]
        objects = objects_to_build()
        with (folder / "build.ninja").open("w") as file:
            writer = ninja.Writer(file)
            line = f"{ninja.escape(shlex.join(command))} $flags -MMD -MF $out.d -c $in -o $out"
            writer.rule("compile", line, depfile="$out.d", deps="gcc")
            for name, source, flags in objects:
                path = str((SOURCES / source).resolve())
                writer.build(f"{name}.o", "compile", path, variables={"flags": flags})
        subprocess.run([Path(ninja.BIN_DIR) / "ninja", "-C", folder], check=True)
        extension.extra_objects = [str(folder / f"{name}.o") for name, _, _ in objects]
        self.force = True
        super().build_extension(extension)


setup(
    ext_modules=[Extension("fastkl._C", sources=[], language="c++", extra_link_args=OPENMP)],
    cmdclass={"build_ext": NinjaBuild},
    package_dir={"fastkl_kernels": "kernels/fastkl_kernels"},
)
