"""Building the packaged CUDA and C++ files."""

import ctypes
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from warpsmith.base import nvrtc
from warpsmith.base.errors import Unsupported

FOLDER = Path(__file__).parent
Kernels = Callable[[str], Callable[..., None]]  # gives the kernel of a name


def binary(file: str, defines: Mapping[str, int], arch: str) -> nvrtc.Binary:
    headers = {path.name: path.read_text("utf-8") for path in FOLDER.glob("*.cuh")}
    source = (FOLDER / file).read_text("utf-8")
    return nvrtc.build(source, arch, name=file, defines=defines, headers=headers)


def kernels(file: str, defines: Mapping[str, int], device: torch.device) -> Kernels:
    if device.type != "cuda":
        raise Unsupported("CUDA C++ kernels need an NVIDIA GPU")
    return binary(file, defines, nvrtc.architecture(device)).kernel


def library(source: Path, defines: Mapping[str, int], *flags: str) -> ctypes.CDLL:
    """Build for this very processor, with the system's compiler, and so cache nothing."""
    compiler = next(filter(None, map(shutil.which, ("c++", "g++", "clang++"))), None)
    if not compiler:
        raise Unsupported("there is no C++ compiler: none of c++, g++ and clang++ is on the PATH")
    with tempfile.TemporaryDirectory(prefix="warpsmith-") as folder:
        built = str(Path(folder, "library.so"))
        command = [compiler, "-std=c++17", "-O3", "-march=native", "-shared", "-fPIC", *flags]
        command += [*(f"-D{key}={value}" for key, value in defines.items()), str(source)]
        done = subprocess.run([*command, "-o", built], capture_output=True, text=True)
        if done.returncode:
            lines = done.stderr.splitlines() or [f"exit code {done.returncode}"]
            cause = next((line for line in lines if "error" in line), lines[0])
            raise Unsupported(f"{compiler} could not build {source.name}: {cause}")
        return ctypes.CDLL(built)
