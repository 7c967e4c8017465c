"""What a stand-alone file needs to run CUDA C++. The module is copied into it, never imported."""

import ctypes
import functools
from typing import Any

import torch
from cuda.bindings import driver, nvrtc  # type: ignore[import-untyped]


def succeeded(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(result[0].name)
    return result[-1]


@functools.cache
def cuda_function(text: str, name: str, device: int) -> Any:
    major, minor = torch.cuda.get_device_capability(device)
    options = [f"--gpu-architecture=sm_{major}{minor}".encode(), b"--std=c++17"]
    program = succeeded(nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], []))
    succeeded(nvrtc.nvrtcCompileProgram(program, len(options), options))
    cubin = bytearray(succeeded(nvrtc.nvrtcGetCUBINSize(program)))
    succeeded(nvrtc.nvrtcGetCUBIN(program, cubin))
    module = succeeded(driver.cuModuleLoadData(bytes(cubin)))
    return succeeded(driver.cuModuleGetFunction(module, name.encode()))


def launch_cuda(text: str, name: str, blocks: int, threads: int, *arguments: Any) -> None:
    # A 32-bit integer is the first half of a 64-bit one.
    values = [
        ctypes.c_float(x)
        if isinstance(x, float)
        else ctypes.c_int64(x if isinstance(x, int) else x.data_ptr())
        for x in arguments
    ]
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    function = cuda_function(text, name, torch.cuda.current_device())
    stream, packed = torch.cuda.current_stream().cuda_stream, ctypes.addressof(pointers)
    succeeded(driver.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, packed, 0))
