"""What makes a comparison by cost incomplete or unfair."""

import xarray as xr

from sweep.inputs.errors import listing
from sweep.inputs.parameters import HARDWARE, SCALES
from sweep.results.recorded import record_of

COSTS = ("cost_per_million_tokens", "fleet_cost_per_hour", "price")


def price_warnings(result: xr.Dataset) -> list[str]:
    """All that apply to a result."""
    return unpriced_warnings(result) + same_price_warnings(result)


def unpriced_warnings(result: xr.Dataset) -> list[str]:
    """That of the GPUs without a price, if there are any."""
    record, messages = record_of(result), []
    unpriced = set()
    if "price" in result.coords and "gpu" in result.coords:
        price, gpus = xr.broadcast(
            result["price"].isnull().any(set(result["price"].dims) - set(result["gpu"].dims)),
            result["gpu"],
        )
        unpriced = set(gpus.values[price.values].tolist())
    if "prefill_gpu" in result.coords:
        others = set(result["prefill_gpu"].values.flat) & set(record.get("gpus", ()))
        unpriced |= {str(name) for name in others if "price" not in record["gpus"][name]}
    if unpriced:
        messages.append(
            f"No price is known for {listing(sorted(unpriced), 100)}, so they are left out of "
            "comparisons by cost. Give one under [gpus.NAME], as price = 2.5."
        )
    return messages


def same_price_warnings(result: xr.Dataset) -> list[str]:
    """That of designs which differ in their hardware and not in their price, if there are any."""
    given, messages = record_of(result).get("parameters", {}), []
    changed = [name for name in (*HARDWARE, *SCALES) if given.get(name, 1) not in (1, [1])]
    swept = [name for name in changed if isinstance(given[name], list | str)]
    priced = result["price"].dims if "price" in result.coords else ()  # as assigned in xarray
    if changed := [name for name in (swept if "price" in given else changed) if name not in priced]:
        messages.append(
            f"The hardware is changed ({listing(changed)}) at an unchanged price, so by cost the "
            "most hardware always wins. To find the best buy, give each design its price in xarray."
        )
    return messages
