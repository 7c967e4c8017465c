"""Every setting that comes from the environment. Each is read when it is asked for."""

import os
import re
import tempfile
from pathlib import Path

_TOOLCHAIN = re.compile(
    r"PATH|LANG|TMPDIR|CC|CXX|CPATH|MAX_JOBS|(LD_)?LIBRARY_PATH"
    r"|(LC|CUDA|CUDNN|CUBLAS|NVCC|HIP|ROCM|ROCR|TORCH|PYTORCH|TRITON|OMP|MKL)_\w+"
)
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL|AUTH")


def cache_dir() -> Path:
    """Where kernels and tuning results are kept. The folder need not exist yet."""
    if chosen := os.environ.get("WARPSMITH_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    # The XDG specification says to ignore a relative path. "~" stays relative without a home.
    for parent in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(parent):
            return Path(parent, "warpsmith")
    return Path(tempfile.gettempdir(), f"warpsmith-{os.getuid()}")


def quieten_profiler() -> None:
    """PyTorch's profiler reads the level of its log once, when it first starts."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # above all of its messages


def toolchain_environment() -> dict[str, str]:
    """What a process needs to compile and run kernels, and nothing else of the user's."""
    return {
        name: value
        for name, value in os.environ.items()
        if _TOOLCHAIN.fullmatch(name) and not _SECRET.search(name)
    }


def replace_environment(values: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(values)


def model_endpoint() -> str | None:
    return os.environ.get("OPENAI_BASE_URL") or None


def model_key(variable: str) -> str | None:
    return os.environ.get(variable, "").strip() or None
