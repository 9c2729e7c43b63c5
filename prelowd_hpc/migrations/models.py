"""The headers of model files of formats 1 and 2."""

from typing import Any


def upgrade_model_header(header: dict[str, Any], version: int) -> dict[str, Any]:
    """The JSON in a safetensors file's metadata, in the current format. A checkpoint's needs no change.

    Format 1 described a model by its `kind` and its constructor's `arguments`. Format 2 kept those beside `model`.
    """
    if version >= 3 or "arguments" not in header:
        return header
    description = header["model"] if version == 2 else _description(header["kind"], header["arguments"])
    return {key: value for key, value in header.items() if key != "arguments"} | {"model": description}


def _description(kind: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """All models of format 1 were periodic, had unnamed channels and predicted the state. A split one held an FFNO."""
    options = dict(arguments)
    dims, count = options.pop("dims"), options.pop("channels")
    channels = ["u"] if count == 1 else [f"u{index}" for index in range(count)]
    return {
        "kind": kind,
        "domain": {"boundaries": ["periodic"] * dims, "channels": channels, "grid": options.pop("grid", [])},
        "scale": options.pop("scale", "none"),
        "predicts": "state",
        "source": _description("ffno", options.pop("line")) if "line" in options else None,
        "options": options,
    }
