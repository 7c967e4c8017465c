"""How this machine's GPUs reach each other and the network. None is "unknown" throughout.

It asks the CUDA driver, NVML and sysfs. It sends nothing, and raises nothing if one is missing.
"""

import collections
import contextlib
import functools
import importlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from warpsmith.base.driver import bindings, checked
from warpsmith.base.errors import first_line
from warpsmith.distributed import cards as sysfs
from warpsmith.distributed.cards import Card

Value = TypeVar("Value")
SWITCH, ELSEWHERE = "NVSwitch", "unknown"
_NEAR = ("PIX", "PXB")  # as far as NCCL takes GPUDirect RDMA, unless NCCL_NET_GDR_LEVEL is set


@dataclass
class Gpu:
    number: int
    address: str | None  # on the PCI bus
    rdma: bool | None  # the driver's attribute for GPUDirect RDMA
    dma_buf: bool | None
    # How many active NVLinks end at SWITCH, at each PCI address, or ELSEWHERE.
    links: dict[str, int] | None = None


@dataclass
class Pair:
    first: int
    second: int
    peer_access: bool | None  # both ways
    links: int | None  # NVLinks that the two can use at once
    switched: bool | None
    distance: str | None  # over PCIe


@dataclass
class Fabric:
    gpus: list[Gpu]
    pairs: list[Pair]
    cards: list[Card] | None
    peer_memory: bool | None  # nvidia-peermem is loaded
    notes: list[str] = field(default_factory=list)  # why something is unknown


def survey(root: Path = Path("/")) -> Fabric:
    """Of the GPUs that this process may use. `root` holds sys, proc and dev."""
    notes: list[str] = []
    gpus = [_gpu(number, notes) for number in range(torch.cuda.device_count())]
    if gpus:
        _asked("NVML", notes, lambda: _read_links(gpus, notes))
    pairs = [_pair(*two, root, notes) for two in itertools.combinations(gpus, 2)]
    found = sysfs.cards(root)
    for card in found or ():
        card.distances = [sysfs.distance(root, card.address, gpu.address) for gpu in gpus]
    if found is None:
        notes.append("sysfs shows no network interface: a container may hide it")
    return Fabric(gpus, pairs, found, sysfs.peer_memory(root), list(dict.fromkeys(notes)))


def way_out(fabric: Fabric, gpu: Gpu) -> tuple[bool | None, str]:
    """Whether NCCL's defaults let a card reach this GPU's memory, and why.

    NCCL decides, and its settings and plug-ins can decide otherwise.
    """
    if fabric.cards is None:
        return None, "unknown: the network cards cannot be seen"
    usable = [card for card in fabric.cards if card.carries_rdma]
    if not usable:
        if any(c.kind in sysfs.RDMA_KINDS and c.state == "up" for c in fabric.cards):
            return False, "sockets through host memory, since /dev/infiniband is not passed in"
        if any(c.kind in sysfs.RDMA_KINDS and c.state is None for c in fabric.cards):
            return None, "unknown: the state of an RDMA card cannot be read"
        return False, "sockets through host memory, since no RDMA card is up"
    staged = "RDMA through host memory, since"
    if gpu.rdma is False:
        return False, f"{staged} the GPU lacks GPUDirect RDMA"
    if all(card.kind == "EFA" for card in usable):
        return None, "unknown: EFA goes through the aws-ofi-nccl plug-in, which has its own rules"
    if fabric.peer_memory is False and gpu.dma_buf is False:
        return False, f"{staged} there is neither nvidia-peermem nor DMA-BUF"
    distances = {card.distances[gpu.number] for card in usable}
    if not distances.intersection(_NEAR):
        if None in distances:
            return None, "unknown: the PCIe tree cannot be seen"
        if gpu.links != {} and any(d in _NEAR for card in usable for d in card.distances):
            return None, "unknown: no card is near, but NCCL may reach one over NVLink"
        return False, f"{staged} every card lies beyond a host bridge (see NCCL_NET_GDR_LEVEL)"
    if gpu.rdma is None or not (fabric.peer_memory or gpu.dma_buf):
        return None, "unknown: a card is near, but the driver's support cannot be read"
    if fabric.peer_memory:
        return True, "GPUDirect RDMA by nvidia-peermem"
    return True, "GPUDirect RDMA by DMA-BUF, if the card's driver takes it"


def _asked(whom: str, notes: list[str], question: Callable[[], Value]) -> Value | None:
    try:
        return question()
    except Exception as error:  # each library, and each way of lacking one, has its own
        notes.append(f"{whom} did not answer: {first_line(error):.200}")
        return None


def _gpu(number: int, notes: list[str]) -> Gpu:
    def device() -> tuple[Any, Any]:
        driver = bindings("driver")
        checked(driver.cuInit(0), "starting it")
        return driver, checked(driver.cuDeviceGet(number), "finding a device")

    def address() -> str | None:
        driver, found = device()
        text = checked(driver.cuDeviceGetPCIBusId(32, found), "reading a PCI address")
        return _address(text.partition(b"\0")[0].decode())

    def attribute(name: str) -> bool | None:
        def read() -> bool:
            driver, found = device()
            which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return bool(checked(driver.cuDeviceGetAttribute(which, found), f"reading {name}"))

        return _asked("the CUDA driver", notes, read)

    abilities = attribute("GPU_DIRECT_RDMA_SUPPORTED"), attribute("DMA_BUF_SUPPORTED")
    return Gpu(number, _asked("the CUDA driver", notes, address), *abilities)


def _address(text: str) -> str | None:
    """As sysfs spells it. NVML has a longer domain, and both it and the driver use capitals."""
    try:
        domain, bus, slot, function = (int(n, 16) for n in text.replace(".", ":").split(":"))
    except ValueError:
        return None
    return f"{domain:04x}:{bus:02x}:{slot:02x}.{function:x}"


def _read_links(gpus: list[Gpu], notes: list[str]) -> None:
    try:
        nvml = importlib.import_module("cuda.bindings.nvml")
    except ImportError:
        notes.append("NVLink is read through a newer cuda-bindings: pip install -U cuda-bindings")
        return
    nvml.init_v2()
    try:
        for gpu in gpus:
            if gpu.address:
                gpu.links = _asked("NVML", notes, functools.partial(_links, nvml, gpu.address))
    finally:
        nvml.shutdown()


def _links(nvml: Any, address: str) -> dict[str, int]:
    device, ends = nvml.device_get_handle_by_pci_bus_id_v2(address), []
    for link in range(nvml.NVLINK_MAX_LINKS):
        try:
            if nvml.device_get_nvlink_state(device, link) != nvml.EnableState.ENABLED:
                continue
        except (nvml.NotSupportedError, nvml.InvalidArgumentError):  # it has no such link
            continue
        end = None
        with contextlib.suppress(nvml.NvmlError):
            kind = nvml.device_get_nvlink_remote_device_type(device, link)
            if kind == nvml.IntNvLinkDeviceType.SWITCH:
                end = SWITCH
            elif kind == nvml.IntNvLinkDeviceType.GPU:
                end = _address(nvml.device_get_nvlink_remote_pci_info_v2(device, link).bus_id)
        ends.append(end or ELSEWHERE)
    return dict(collections.Counter(ends))


def _pair(first: Gpu, second: Gpu, root: Path, notes: list[str]) -> Pair:
    def both_ways() -> bool:
        orders = itertools.permutations((first.number, second.number))
        return all(torch.cuda.can_device_access_peer(*order) for order in orders)

    access = _asked("PyTorch", notes, both_ways)
    distance = sysfs.distance(root, first.address, second.address)
    return Pair(first.number, second.number, access, *_links_between(first, second), distance)


def _links_between(first: Gpu, second: Gpu) -> tuple[int | None, bool | None]:
    if first.links == {} or second.links == {}:
        return 0, False
    if first.links is None or second.links is None:
        return None, None
    if through := min(first.links.get(SWITCH, 0), second.links.get(SWITCH, 0)):
        return through, True
    if direct := first.links.get(second.address or "", 0):
        return direct, False
    return (None, None) if ELSEWHERE in first.links else (0, False)
