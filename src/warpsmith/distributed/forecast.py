"""The path that each call will take on a machine, asked of the code that routes the calls."""

import bisect
import itertools
from dataclasses import dataclass

from warpsmith.base import nvrtc
from warpsmith.base.errors import Unsupported, first_line
from warpsmith.distributed import routes
from warpsmith.distributed.fabric import Fabric
from warpsmith.distributed.routes import Place

_NO_LIMIT = 2**50


@dataclass
class Band:
    route: str
    most_bytes: int | None  # of the call's largest tensor; None for all that are larger


@dataclass
class Forecast:
    group: str
    peers_mapped: bool | None
    reason: str | None  # why not
    calls: dict[str, list[Band]]  # empty if `peers_mapped` is unknown


def forecasts(fabric: Fabric) -> list[Forecast]:
    """For a rank on each GPU, for the pairs that do better than that, and across nodes."""
    if not fabric.gpus:
        return [_forecast("ranks on CPUs", [Place("here", None)] * 2, "cpu")]
    count, apart = len(fabric.gpus), [it for it in fabric.pairs if it.peer_access is False]
    here = [
        Place("here", str(at), tuple(str(pair.second) for pair in apart if pair.first == at))
        for at in range(count)
    ]
    if count == 1:
        found = [_forecast("two ranks that share this GPU", here * 2, "cuda")]
    else:
        found = [_forecast(f"the {count} GPUs of this node", here, "cuda")]
    if found[0].peers_mapped and any(pair.peer_access is None for pair in fabric.pairs):
        found = [Forecast(found[0].group, None, "peer access is unknown", {})]
    elif not found[0].peers_mapped and (pairs := [it for it in fabric.pairs if it.peer_access]):
        listed = ", ".join(f"{pair.first}+{pair.second}" for pair in pairs)
        two = _forecast(
            f"two GPUs: {listed}", [here[pairs[0].first], here[pairs[0].second]], "cuda"
        )
        found += [two] if two.peers_mapped else []
    return [*found, _forecast("ranks on several nodes", [here[0], Place("there", "any")], "cuda")]


def bands(call: str, ranks: int, mapped: bool, device_type: str) -> list[Band]:
    """No route comes back at a larger size, so bisection finds where each ends."""

    def route(nbytes: int) -> str:
        return routes.route(call, nbytes, ranks, mapped, device_type)

    found, start, limit = [], 0, 1 if call == "barrier" else _NO_LIMIT
    while start < limit:
        taken = route(start)
        start = bisect.bisect(range(limit), False, lo=start, key=lambda n: route(n) != taken)
        found.append(Band(taken, start - 1 if start < limit else None))
    return found


def _forecast(group: str, places: list[Place], device_type: str) -> Forecast:
    reasons = (routes.why_not_mapped(*two) for two in itertools.combinations(places, 2))
    reason = next(filter(None, reasons), None) or _why_no_kernels(len(places))
    calls = {call: bands(call, len(places), not reason, device_type) for call in routes.CALLS}
    return Forecast(group, not reason, reason, calls)


def _why_no_kernels(ranks: int) -> str | None:
    if ranks > routes.MOST_RANKS:
        return f"they are more than {routes.MOST_RANKS}"
    try:
        nvrtc.architecture(), nvrtc.version()
    except (Unsupported, RuntimeError) as why:
        return first_line(why)
    return None
