"""`--gpus` and `--rate` as the resource and the queue that a pool would have in its settings file."""

from collections.abc import Mapping
from math import ceil
from typing import Any

from ptaskd.config.schema import QUEUE_KEYS, TOP_KEYS
from ptaskd.model.options import parse_keys, text
from ptaskd.model.task import DEFAULT_QUEUE


def make_pool_settings(flags: Mapping[str, Any]) -> dict[str, Any]:
    """With more workers than GPUs, the workers share them evenly."""
    parsers = {"gpus": _parse_gpus, "rate": QUEUE_KEYS["rate"], "workers": TOP_KEYS["workers"]}
    given = parse_keys({name: flags.get(name) for name in parsers}, parsers, "--")
    queue: dict[str, Any] = {}
    settings: dict[str, Any] = {"queues": {DEFAULT_QUEUE: queue}}
    if "rate" in given:
        queue["rate"] = flags["rate"]
    if gpus := given.get("gpus"):
        settings["workers"] = workers = given.get("workers", len(gpus))
        share = ceil(workers / len(gpus))
        settings["resources"] = {"gpu": {"items": gpus, "share": share, "env": "CUDA_VISIBLE_DEVICES"}}
        queue["needs"] = {"gpu": 1}
    return settings


def _parse_gpus(value: str) -> list[str]:
    gpus = [gpu.strip() for gpu in value.split(",")]
    if not all(gpus):
        raise ValueError(f"{value!r:.80} is not a list of GPUs, such as 0,1")
    text(value)
    if len(set(gpus)) < len(gpus):
        raise ValueError(f"{value!r:.80} names a GPU twice; for several tasks on each GPU, raise -j")
    return gpus
