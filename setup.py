"""Builds the native module with CMake, and with CUDA where that can work."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
CUDA_MAJOR = 13


def find_nvcc() -> str | None:
    if "CUDACXX" in os.environ:
        return shutil.which(os.environ["CUDACXX"])
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return shutil.which("nvcc") or shutil.which("nvcc", path=f"{home}/bin")


def cuda_obstacle() -> str | None:
    if sys.platform != "linux":
        return "CUDA builds need Linux"
    nvcc = find_nvcc()
    if nvcc is None:
        return f"the build found no nvcc (put CUDA {CUDA_MAJOR} on PATH and reinstall)"
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False)
    release = re.search(r"release (\d+)\.\d+", banner.stdout)
    if release is None or int(release[1]) != CUDA_MAJOR:
        found = release[0] if release else "of an unknown release"
        return f"the build's nvcc is {found} (put CUDA {CUDA_MAJOR} on PATH and reinstall)"
    return None


def reason_for_cpu_only() -> str | None:
    choice = os.environ.get("FHEACCEL_CUDA", "")
    if choice not in ("", "0", "1"):
        sys.exit(f"FHEACCEL_CUDA is {choice!r}; set it to 0 or 1, or leave it unset")
    if choice == "0":
        return "it was built with FHEACCEL_CUDA=0"
    obstacle = cuda_obstacle()
    if choice == "1" and obstacle:
        sys.exit(f"FHEACCEL_CUDA=1 asks for CUDA, but {obstacle}")
    return obstacle


def wants_cutlass() -> bool:
    """Asked for here and not in pyproject.toml, because its wheel installs only where CUDA does."""
    choice = os.environ.get("FHEACCEL_CUTLASS", "")
    if choice not in ("", "0"):
        sys.exit(f"FHEACCEL_CUTLASS is {choice!r}; set it to 0, or leave it unset")
    return choice != "0" and reason_for_cpu_only() is None


class BuildWithCMake(build_ext):
    def build_extension(self, ext: Extension) -> None:
        import pybind11

        output = Path(self.get_ext_fullpath(ext.name)).parent.resolve()
        options = {
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": output,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        if reason := reason_for_cpu_only():
            options |= {"FHEACCEL_CUDA": "OFF", "FHEACCEL_NO_CUDA_REASON": reason}
        else:
            options |= {"FHEACCEL_CUDA": "ON", "CMAKE_CUDA_COMPILER": find_nvcc()}
            if not wants_cutlass():
                options["FHEACCEL_CUTLASS"] = "OFF"
        # A cache left by another pip run points into that run's vanished environment.
        configure = ["cmake", "--fresh", "-S", str(ROOT), "-B", self.build_temp]
        subprocess.run([*configure, *(f"-D{k}={v}" for k, v in options.items())], check=True)
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(os.cpu_count() or 1))
        subprocess.run(["cmake", "--build", self.build_temp, "--parallel", jobs], check=True)


setup(
    # python/fheaccel/models is a link, there for type checkers.
    packages=[
        *find_packages("python", exclude=["fheaccel.models*"]),
        "fheaccel.models",
        "fheaccel.models.assets",
    ],
    package_dir={"": "python", "fheaccel.models": "models"},
    package_data={
        "fheaccel": ["py.typed", "*.pyi"],
        "fheaccel.accel": ["chips/*.toml"],
        "fheaccel.models.assets": ["*"],
    },
    setup_requires=["nvidia-cutlass>=4,<5"] if wants_cutlass() else [],
    ext_modules=[Extension("fheaccel._native", sources=[])],
    cmdclass={"build_ext": BuildWithCMake},
)
