"""Models that are not PyTorch's. A framework is imported only when one of its models is given."""

import importlib
import os
from types import ModuleType

from warpsmith.base.errors import InputError

# For each package here, the modules whose classes it serves, or refuses in its own words.
_SERVED = {
    "tensorflow": ("keras.", "tf_keras.", "tensorflow.", f"{__name__}.tensorflow."),
    "xgboost": ("xgboost.", f"{__name__}.xgboost."),
}
_OF_PYTORCH = (".py", ".ws", ".pt2", ".pt", ".pth", ".safetensors")


def of(model: object) -> ModuleType | None:
    """The package that serves `model`, or None for PyTorch. A path is a saved XGBoost model."""
    if isinstance(model, str | os.PathLike):
        name = os.fsdecode(model)
        if name.startswith(("hf:", "timm:")) or name.lower().endswith(_OF_PYTORCH):
            raise InputError(
                f"pass the model itself, not {name!r}: only XGBoost's files can be named here, and "
                "other programs on the command line"
            )
        return importlib.import_module(f"{__name__}.xgboost")
    homes = [f"{kind.__module__}." for kind in type(model).__mro__]
    for package, modules in _SERVED.items():
        if any(home.startswith(modules) for home in homes):
            return importlib.import_module(f"{__name__}.{package}")
    if not callable(model) and any(home.startswith("sklearn.") for home in homes):
        raise InputError(
            f"a {type(model).__name__} is not served, only XGBoost's own estimators: from a "
            "pipeline pass pipeline[-1] with the rows pipeline[:-1].transform(X), and from a "
            "search its best_estimator_"
        )
    return None
