"""The device catalogue: what the scheduler and the cost model need to know about hardware."""

import dataclasses
import functools
from dataclasses import dataclass

import torch

from warpsmith.base.errors import InputError


@dataclass(frozen=True)
class Device:
    """Rates are rough sustained figures. They rank schedules and are never reported as results."""

    name: str
    backend: str  # "cuda", "hip" or "cpu"
    arch: str  # "90" for sm_90, "gfx90a", or empty
    processors: int
    shared_bytes: int  # the most that one block may use
    matrix_flops: float  # 16-bit operands
    vector_ops: float
    bandwidth: float  # bytes a second
    launch_seconds: float = 3e-6

    @property
    def is_gpu(self) -> bool:
        return self.backend != "cpu"

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability times ten; zero for other devices."""
        return int(self.arch) if self.backend == "cuda" else 0


CATALOGUE = {
    device.name: device
    for device in (
        Device("cpu", "cpu", "", 1, 0, 1e11, 5e9, 1e10, 5e-6),
        Device("t4", "cuda", "75", 40, 65536, 40e12, 4e12, 0.25e12),
        Device("a100", "cuda", "80", 108, 166912, 250e12, 9.7e12, 1.7e12),
        Device("h100", "cuda", "90", 132, 232448, 740e12, 28e12, 3.0e12),
        Device("h200", "cuda", "90", 132, 232448, 740e12, 28e12, 4.3e12),
        Device("b200", "cuda", "100", 148, 232448, 1500e12, 35e12, 6.5e12),
        Device("rtx5090", "cuda", "120", 170, 101376, 200e12, 50e12, 1.6e12),
        Device("mi250", "hip", "gfx90a", 104, 65536, 130e12, 11e12, 1.3e12),
    )
}


def named(name: str) -> Device:
    try:
        return CATALOGUE[name.lower()]
    except KeyError:
        raise InputError(f"unknown target {name!r}: choose from {', '.join(CATALOGUE)}") from None


def parse(given: torch.device | str | int | None) -> torch.device:
    """A user's argument. A number is a GPU's, and None is the current GPU if there is one."""
    if given is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
    except (RuntimeError, TypeError):
        raise InputError(f"{given!r:.60} is not a device: write 'cuda' or 'cuda:1'") from None


@functools.cache
def describe(device: torch.device) -> Device:
    """Describe a device that is present, borrowing rates from its nearest relative."""
    if device.type != "cuda":
        return CATALOGUE["cpu"]
    found = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        relative, arch = CATALOGUE["mi250"], found.gcnArchName.split(":")[0]
    else:
        capability = found.major * 10 + found.minor
        relatives = [entry for entry in CATALOGUE.values() if entry.backend == "cuda"]
        relative = min(
            relatives,
            key=lambda entry: (
                entry.name not in found.name.lower().replace(" ", ""),
                abs(entry.capability - capability),
            ),
        )
        arch = str(capability)
    return dataclasses.replace(
        relative,
        name=found.name,
        arch=arch,
        processors=found.multi_processor_count,
        shared_bytes=getattr(found, "shared_memory_per_block_optin", relative.shared_bytes),
    )
