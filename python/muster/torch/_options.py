"""From the options and variables of PyTorch's backends to the settings of muster's."""

import os
from collections.abc import Iterator
from typing import Any

from torch._C import _distributed_c10d as stock

NAME = "muster"
_YES, _NO = ("1", "y", "yes", "t", "true"), ("", "0", "n", "no", "f", "false")
_PREFIX = "TORCH_NCCL_"
_HONOURED = {"BLOCKING_WAIT", "HIGH_PRIORITY", "NAN_CHECK", "USE_COMM_NONBLOCKING"}
_HONOURED |= {"DEBUG_INFO_TEMP_FILE", "DUMP_ON_TIMEOUT", "TRACE_BUFFER_SIZE"}
# What these ask for is always so, or they tune a watchdog that muster has no need of.
_NEEDLESS = {"ASYNC_ERROR_HANDLING", "AVOID_RECORD_STREAMS", "CUDA_EVENT_CACHE", "DESYNC_DEBUG"}
_NEEDLESS |= {"ENABLE_MONITORING", "HEARTBEAT_TIMEOUT_SEC", "PROPAGATE_ERROR"}


def is_switched_on(variable: str) -> bool:
    value = os.environ.get(variable, "").strip().lower()
    if value not in _YES + _NO:
        raise ValueError(f"{variable} must be 0 or 1, not {os.environ[variable]!r}")
    return value in _YES


def is_nccls(options: Any) -> bool:
    return hasattr(options, "is_high_priority_stream")


def take_variables(settings: Any) -> None:
    replaces_nccl = settings.backend == "nccl"
    lanes = os.environ.get("MUSTER_GPU_LANES", "").strip().lower()
    settings.gpu_lanes = lanes or ("group" if replaces_nccl else "pair")
    if replaces_nccl:
        settings.is_high_priority |= is_switched_on("TORCH_NCCL_HIGH_PRIORITY")
        settings.checks_nan = is_switched_on("TORCH_NCCL_NAN_CHECK")
        settings.has_blocking_wait = is_switched_on("TORCH_NCCL_BLOCKING_WAIT")
        if is_switched_on("TORCH_NCCL_USE_COMM_NONBLOCKING"):
            os.environ.setdefault("MUSTER_NCCL_MODE", "nonblocking")


def take_options(settings: Any, options: Any) -> None:
    """Those of another backend count for nothing: a split gives one object to all of a group's."""
    if settings.backend == "gloo":
        kind = stock.ProcessGroupGloo._Options  # type: ignore[attr-defined]
        settings.stock_options = options if isinstance(options, kind) else kind()
    elif is_nccls(options):
        settings.is_high_priority = options.is_high_priority_stream
        settings.min_ctas = max(options.config.min_ctas, 0)  # a bound that is not set is negative
        settings.max_ctas = max(options.config.max_ctas, 0)
    elif getattr(options, "backend", None) == NAME:
        settings.is_high_priority = options.is_high_priority
        settings.min_ctas, settings.max_ctas = options.min_ctas, options.max_ctas
    if settings.backend == "nccl":
        fresh = stock.ProcessGroupNCCL.Options
        settings.stock_options = options if is_nccls(options) else fresh(settings.is_high_priority)
    if settings.stock_options:
        settings.stock_options._timeout = settings._timeout


def _changed_fields(config: Any) -> Iterator[str]:
    default = stock.ProcessGroupNCCL.Options().config
    for field in dir(config):
        value = getattr(config, field)
        if not field.startswith("_") and not callable(value) and value != getattr(default, field):
            yield field


def list_dropped(name: str, options: Any) -> list[str]:
    """What the user has set for a group of that backend, and muster has no counterpart of."""
    dropped = []
    if name == "gloo":
        if getattr(options, "_devices", None):
            dropped.append("the devices of ProcessGroupGloo's options")
        if not os.environ.get("MUSTER_INTERFACE") and os.environ.get("GLOO_SOCKET_IFNAME"):
            dropped.append("GLOO_SOCKET_IFNAME (MUSTER_INTERFACE takes its place)")
    elif is_nccls(options):
        fields = set(_changed_fields(options.config)) - {"min_ctas", "max_ctas"}
        dropped += [f"config.{field} of ProcessGroupNCCL.Options" for field in sorted(fields)]
    if name == "nccl":
        variables = {v.removeprefix(_PREFIX) for v in os.environ if v.startswith(_PREFIX)}
        dropped += [_PREFIX + variable for variable in sorted(variables - _HONOURED - _NEEDLESS)]
    return dropped
