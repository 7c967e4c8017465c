"""What time can be lost to. Each cause is one decorated function, in one of these modules."""

from warpsmith.analysis.causes import bounds, collectives, feeding, host, pace  # noqa: F401
from warpsmith.analysis.causes.table import in_turn

__all__ = ["in_turn"]
