"""Builds the native module with CMake, and with CUDA wherever there is a GPU or a toolkit."""

import ctypes.util
import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
CAPABILITIES = (75, 80, 86, 89, 90, 100, 120)
# Any driver for CUDA 13 runs what 13.0 makes, its PTX too.
NVCC_PACKAGES = "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*"


def output_of(*command: str) -> str:
    if shutil.which(command[0]) is None:
        return ""
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return "" if result.returncode else result.stdout


def capabilities_in(text: str) -> list[int]:
    return sorted({int(major + minor) for major, minor in re.findall(r"(\d+)\.(\d)\b", text)})


@functools.cache
def cards() -> list[int]:
    """The compute capabilities of this machine's."""
    return capabilities_in(output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv"))


def has_driver() -> bool:
    is_loaded = Path("/proc/driver/nvidia/version").exists()
    return bool(is_loaded or cards() or ctypes.util.find_library("cuda"))


@functools.cache
def toolkit_nvcc() -> str | None:
    """The machine's own, if it is of CUDA 12 or 13."""
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    names = [os.environ["CUDACXX"]] if "CUDACXX" in os.environ else ["nvcc", f"{home}/bin/nvcc"]
    usable = (n for n in names if re.search(r"release 1[23]\.", output_of(n, "--version")))
    return next(map(shutil.which, usable), None)


def packaged_nvcc() -> Path:
    for folder in sys.path:
        if (nvcc := Path(folder, "nvidia/cu13/bin/nvcc")).is_file():
            return nvcc
    sys.exit(
        f"the build needs nvcc; run `pip install '{NVCC_PACKAGES}'`, or set FHEACCEL_CUDA=0 to "
        "build for the CPU alone"
    )


def reason_for_cpu_only() -> str | None:
    choice = os.environ.get("FHEACCEL_CUDA", "")
    if choice not in ("", "0", "1"):
        sys.exit(f"FHEACCEL_CUDA is {choice!r}; set it to 0 or 1, or leave it unset")
    if sys.platform != "linux":
        if choice == "1":
            sys.exit("FHEACCEL_CUDA=1 asks for CUDA, but CUDA builds need Linux")
        return "CUDA builds need Linux"
    cure = "reinstall fheaccel with FHEACCEL_CUDA=1 and pip's --no-cache-dir"
    if choice == "0":
        return f"it was built with FHEACCEL_CUDA=0 ({cure})"
    if choice == "1" or toolkit_nvcc() or has_driver():
        return None
    return f"it was built where there was no NVIDIA driver ({cure})"


def architectures(nvcc: str) -> str:
    """As CMake takes them: machine code for each, and PTX that later cards' drivers compile."""
    known = [int(n) for n in re.findall(r"compute_(\d+)\b", output_of(nvcc, "--list-gpu-arch"))]
    known = sorted(n for n in known if n >= CAPABILITIES[0])
    asked = os.environ.get("FHEACCEL_CUDA_ARCHS", "")
    if asked not in ("", "all"):
        wanted = capabilities_in(asked)
        if not wanted or not {*wanted} <= {*known} or re.sub(r"\d+\.\d|[ ,;]", "", asked):
            names = " ".join(str(n / 10) for n in known)
            sys.exit(f"FHEACCEL_CUDA_ARCHS is {asked!r}; set it to all, or to some of {names}")
    elif not asked and (present := [card for card in cards() if card >= known[0]]):
        wanted = sorted({max(n for n in known if n <= card) for card in present})
    else:
        wanted = [n for n in CAPABILITIES if n in known]
    # Only from 8.0 on does the PTX have the tensor-core kernel.
    with_ptx = {wanted[0], next((n for n in wanted if n >= 80), 80)}
    return ";".join([*(f"{n}-real" for n in wanted), *(f"{n}-virtual" for n in sorted(with_ptx))])


def cuda_options(build: Path, lasting: Callable[[Path], Path] = Path) -> dict[str, object]:
    nvcc, options = toolkit_nvcc() or str(packaged_nvcc()), dict[str, object]()
    if not toolkit_nvcc():
        # The packages have the runtime only by its versioned name, and not where nvcc looks.
        home = lasting(Path(nvcc).parents[1])
        nvcc, libraries = str(home / "bin/nvcc"), home / "lib"
        (link := build.resolve() / "cudart/libcudart.so").parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(libraries / "libcudart.so.13")
        options["CMAKE_CUDA_FLAGS"] = f'-L"{libraries}" -L"{link.parent}"'
        options["CMAKE_LIBRARY_PATH"] = f"{link.parent};{libraries}"
    if not wants_cutlass():
        options["FHEACCEL_CUTLASS"] = "OFF"
    elif (cutlass := find_spec("cutlass_library")) and cutlass.origin:
        options["FHEACCEL_CUTLASS"] = lasting(Path(cutlass.origin).parent / "source/include")
    return options | {"CMAKE_CUDA_COMPILER": nvcc, "CMAKE_CUDA_ARCHITECTURES": architectures(nvcc)}


def build_requirements() -> list[str]:
    """Asked for here and not in pyproject.toml, because they install only where CUDA does."""
    needs_nvcc = reason_for_cpu_only() is None and toolkit_nvcc() is None
    return ["nvidia-cutlass>=4,<5"] * wants_cutlass() + [NVCC_PACKAGES] * needs_nvcc


def wants_cutlass() -> bool:
    choice = os.environ.get("FHEACCEL_CUTLASS", "")
    if choice not in ("", "0"):
        sys.exit(f"FHEACCEL_CUTLASS is {choice!r}; set it to 0, or leave it unset")
    return choice != "0" and reason_for_cpu_only() is None


def kept_in(build: Path, package: Path) -> Path:
    """A copy of it, since pip deletes the environment that it builds in."""
    files = sorted((str(x.relative_to(package)), x.stat().st_size) for x in package.rglob("*.h"))
    copy = build / f"{package.name}-{hashlib.sha256(repr(files).encode()).hexdigest()[:12]}"
    if not copy.exists():
        shutil.copytree(package, copy.with_suffix(".new"), dirs_exist_ok=True)
        copy.with_suffix(".new").rename(copy)
    return copy


class BuildWithCMake(build_ext):
    def build_extension(self, ext: Extension) -> None:
        import pybind11

        # An editable install keeps its objects, so that the next compiles only what has changed.
        build = ROOT / "build/editable" if self.editable_mode else Path(self.build_temp)
        lasting = functools.partial(kept_in, build) if self.editable_mode else Path
        headers = lasting(Path(pybind11.__file__).parent) / "share/cmake/pybind11"
        options: dict[str, object] = {"Python_EXECUTABLE": sys.executable, "pybind11_DIR": headers}
        if reason := reason_for_cpu_only():
            options |= {"FHEACCEL_CUDA": "OFF", "FHEACCEL_NO_CUDA_REASON": reason}
        else:
            options |= {"FHEACCEL_CUDA": "ON", **cuda_options(build, lasting)}
        # CMake's cache cannot follow a change of compiler, so each choice has a folder of its own.
        choice = repr([options, os.environ.get("CXX"), os.environ.get("CMAKE_GENERATOR")])
        build /= hashlib.sha256(choice.encode()).hexdigest()[:12]
        output = Path(self.get_ext_fullpath(ext.name)).parent.resolve()
        options["CMAKE_LIBRARY_OUTPUT_DIRECTORY"] = output
        configure = ["cmake", "-S", str(ROOT), "-B", str(build)]
        subprocess.run([*configure, *(f"-D{k}={v}" for k, v in options.items())], check=True)
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(os.cpu_count() or 1))
        subprocess.run(["cmake", "--build", str(build), "--parallel", jobs], check=True)

    def copy_extensions_to_source(self) -> None:
        """An editable install needs CUDA's runtime beside the module too."""
        super().copy_extensions_to_source()
        for library in Path(self.build_lib, "fheaccel").glob("libcudart.so.*"):
            shutil.copy(library, ROOT / "python/fheaccel")


setup(
    # python/fheaccel/models is a link, there for type checkers.
    packages=[
        *find_packages("python", exclude=["fheaccel.models*"]),
        "fheaccel.models",
        *(f"fheaccel.models.{name}" for name in {"assets", *find_packages("models")}),
    ],
    package_dir={"": "python", "fheaccel.models": "models"},
    package_data={
        "fheaccel": ["py.typed", "*.pyi"],
        "fheaccel.accel": ["chips/*.toml"],
        "fheaccel.models.assets": ["*"],
    },
    setup_requires=build_requirements(),
    ext_modules=[Extension("fheaccel._native", sources=[])],
    cmdclass={"build_ext": BuildWithCMake},
)
