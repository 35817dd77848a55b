"""Where configs come from: the catalog, a file or folder, or the Hugging Face Hub."""

import os
import re
from functools import cache
from pathlib import Path
from typing import Any

from sweep.inputs.errors import InputError, as_table, find, place
from sweep.inputs.files import read_json, shipped
from sweep.inputs.models.spec import ModelSpec, text_keys

QUANTIZATION_FILE = "hf_quant_config.json"


@cache
def model_catalog() -> dict[str, dict[str, Any]]:
    """The built-in configs by name, each with the `hub_ids` that it stands for."""
    tables = shipped("models.toml")
    return {name: tables.get(table.get("base"), {}) | table for name, table in tables.items()}


@cache
def catalog_model(name: str) -> ModelSpec:
    """A built-in model."""
    return ModelSpec(model_catalog()[name], model_catalog()[name]["hub_ids"][0])


def catalog_name(hub_id: str) -> str | None:
    """The built-in model that a Hub id stands for."""
    matches = (name for name, table in model_catalog().items() if find(hub_id, table["hub_ids"]))
    return next(matches, None)


def catalog_checkpoint(hub_id: str) -> tuple[str, str] | None:
    """The built-in model and the `weight_dtype` of a published checkpoint that is on record."""
    for name, table in model_catalog().items():
        for dtype, published in table.get("checkpoints", {}).items():
            if find(hub_id, [published.get("hub_id", "")]):
                return name, dtype
    return None


def is_hub_id(name: str) -> bool:
    """Whether `name` has the form owner/model."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not name.endswith(".json")


def read_model(path: Path, hub_id: str = "") -> ModelSpec:
    """A `config.json` or its folder, with the quantisation file beside it if there is one."""
    path = path / "config.json" if path.is_dir() else path
    document = read_json(path)
    extra = path.with_name(QUANTIZATION_FILE)
    beside = read_json(extra) if path.name == "config.json" and extra.is_file() else None
    with place(hub_id or path):
        keys = text_keys(document)
        if beside is not None:
            beside = as_table(beside, f'{QUANTIZATION_FILE} as {{"quantization": ...}}')
            keys["quantization_config"] = beside.get("quantization", beside)
        folder = str(path.parent.resolve()) if path.name == "config.json" else ""
        return ModelSpec(keys, hub_id or folder)


def download_model(hub_id: str) -> ModelSpec:
    """Fetch the config alone: never code or weights."""
    from huggingface_hub import errors, hf_hub_download

    local = "download its config.json and give that path, or pick from `sweep list models`."
    try:
        path = Path(hf_hub_download(hub_id, "config.json"))
    except errors.GatedRepoError:
        raise InputError(
            f"{hub_id} is gated. Accept its licence on huggingface.co and set HF_TOKEN, or {local}"
        ) from None
    except (errors.RepositoryNotFoundError, errors.RemoteEntryNotFoundError):
        raise InputError(
            f"{hub_id} is no file here, and huggingface.co has no config.json under that id. Check "
            f"the spelling, set HF_TOKEN if it is private or gated, or {local}"
        ) from None
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        raise InputError(
            f"{hub_id} is no file here, and could not be fetched from huggingface.co: the machine "
            f"is offline or access was refused ({type(error).__name__}). Try again, or {local}"
        ) from None
    try:
        hf_hub_download(hub_id, QUANTIZATION_FILE, revision=path.parent.name)
    except Exception as error:
        if _may_exist(hub_id, error) and "quantization_config" not in text_keys(read_json(path)):
            raise InputError(
                f"{hub_id}: its {QUANTIZATION_FILE} could not be fetched, and the config does not "
                f"say how it is quantised. Try again, or {local}"
            ) from None
    return read_model(path, hub_id)


def _may_exist(hub_id: str, error: Exception) -> bool:
    """Whether a quantisation file that could not be fetched may be there all the same."""
    from huggingface_hub import constants, errors

    if constants.HF_HUB_OFFLINE:  # The checkpoint's name is all there is to go by.
        return bool(re.search(r"(?i)fp[48]", hub_id))
    unreached = isinstance(error, errors.LocalEntryNotFoundError)
    return unreached or not isinstance(error, errors.EntryNotFoundError)


def local_path(name: str, folder: Path) -> Path | None:
    """The file or folder called `name`, beside the grid file or in the working folder."""
    expanded = os.path.expanduser(name)
    return next(
        (path for path in (folder / expanded, Path(expanded)) if os.path.exists(path)), None
    )
