"""`vlmpack.forecast`."""

from typing import Any

from vlmpack.data.preview import preview_of
from vlmpack.errors import SettingsError
from vlmpack.loading.indexed.loader import Loader
from vlmpack.sizing.costs import costs_of
from vlmpack.sizing.forecast import CURRENT_BATCH_SIZE, Forecast, forecast_of


def forecast(loader: Loader, model: Any, *, batch_size: int = CURRENT_BATCH_SIZE) -> Forecast:
    """The gain in estimated compute over batches of `batch_size`, for a model or its config."""
    if not isinstance(loader, Loader):
        raise SettingsError(f"forecast needs a Loader's plan, not a {type(loader).__name__}.")
    costs = costs_of(getattr(model, "config", model), loader.data)
    return forecast_of(preview_of(loader.schedule, loader.epoch), costs, batch_size)
