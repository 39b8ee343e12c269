"""Adds the operations of backend/recorder.h to the dumps of PyTorch's flight recorder."""

import json
import os
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch.distributed as dist
from torch._C import _distributed_c10d as stock

from .._library import Status
from ._notices import say_once
from ._options import is_switched_on

Entry = dict[str, Any]
_USUAL_CAPACITY, _MOST_CAPACITY = 2000, 10_000_000
# PyTorch's analyser takes a transfer for a collective if their numbers are equal.
_FIRST_TRANSFER = 10**9
# Clear of the ids that PyTorch gives its own groups.
_FIRST_GROUP = 10**6
_extension: ModuleType | None = None
_pids_that_dumped: set[int] = set()


class Record(NamedTuple):
    backend_id: int
    rank: int
    group_name: str
    description: str
    job_ranks: list[int]
    number: int
    name: str
    transfers: list[tuple[bool, int]]  # whether it sends, and the peer
    tensors: list[tuple[bool, str, list[int]]]  # whether it is an output, the dtype, the sizes
    created_ns: int
    timeout_ms: int
    status: int
    frames: list[tuple[str, str, int]]


def _first_set(*variables: str) -> tuple[str, str]:
    return next(((v, os.environ[v]) for v in variables if os.environ.get(v)), ("", ""))


def _dump_prefix() -> str:
    """Empty unless the user has asked for a dump after a failure."""
    prefix = _first_set("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")[1]
    if not os.environ.get("TORCH_NCCL_DUMP_ON_TIMEOUT"):
        return prefix
    if not is_switched_on("TORCH_NCCL_DUMP_ON_TIMEOUT"):
        return ""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return prefix or str(cache / "torch" / "comm_lib_trace_rank_")


def start(extension: ModuleType) -> None:
    """Tracebacks cost more than a small collective, so only a user who names a size gets them."""
    global _extension
    variable, size = _first_set("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
    if size and not (size.strip().isdecimal() and int(size) <= _MOST_CAPACITY):
        raise ValueError(f"{variable} must be a number from 0 to {_MOST_CAPACITY}, not {size!r}")
    if _dump_prefix():
        extension.on_failure(dump_after_failure)
    extension.start_recorder(int(size or _USUAL_CAPACITY), bool(size))
    _extension = extension


def _records() -> list[Record]:
    return [Record(*fields) for fields in _extension.records()] if _extension else []


def _entry(record: Record, name: str, tensors: list[tuple[bool, str, list[int]]]) -> Entry:
    entry = {
        "pg_id": _FIRST_GROUP + record.backend_id,
        "process_group": (record.group_name, record.description),
        "collective_seq_id": 0 if record.transfers else record.number,
        "p2p_seq_id": _FIRST_TRANSFER + record.number if record.transfers else 0,
        "op_id": record.number,
        "is_p2p": bool(record.transfers),
        "profiling_name": f"nccl:{name}",  # the analyser refuses a library that it does not know
        "time_created_ns": record.created_ns,
        "time_discovered_started_ns": None,
        "time_discovered_completed_ns": None,
        "timeout_ms": record.timeout_ms,
        "state": "completed" if record.status == Status.OK else "started",
        "retired": record.status != Status.PENDING,
        "frames": [{"name": n, "filename": f, "line": line} for n, f, line in record.frames],
    }
    for side, are_outputs in ("input", False), ("output", True):
        entry[f"{side}_dtypes"] = [dtype for out, dtype, _ in tensors if out == are_outputs]
        entry[f"{side}_sizes"] = [sizes for out, _, sizes in tensors if out == are_outputs]
    return entry


def _entries(record: Record) -> Iterator[Entry]:
    """The analyser pairs transfers up only as batches, each of which a "coalesced" entry ends."""
    if not record.transfers:
        yield _entry(record, record.name, record.tensors)
        return
    for i, (sends, peer) in enumerate(record.transfers):
        name = f"send {record.rank}->{peer}" if sends else f"recv {record.rank}<-{peer}"
        yield _entry(record, name, record.tensors[i :: len(record.transfers)])
    yield _entry(record, "coalesced", []) | {"is_p2p": False}


def _add_groups(dump: Entry, records: list[Record], as_number: Callable[[int], Any]) -> None:
    progress: dict[int, list[int]] = {}
    for record in records:
        dump.setdefault("pg_config", {})[record.group_name] = {
            "name": record.group_name,
            "desc": record.description,
            "ranks": str(record.job_ranks),
        }
        latest = progress.setdefault(_FIRST_GROUP + record.backend_id, [-1, -1])
        if not record.transfers:
            latest[:] = record.number, record.number if record.status == Status.OK else latest[1]
    for group, (posted, completed) in progress.items():
        dump.setdefault("pg_status", {})[str(group)] = {
            "last_enqueued_collective": as_number(posted),
            "last_started_collective": as_number(posted),
            "last_completed_collective": as_number(completed),
        }


def _add_entries(dump: Entry, records: list[Record], only_active: bool, has_frames: bool) -> None:
    entries = dump.setdefault("entries", [])
    first_id = max((entry["record_id"] for entry in entries), default=-1) + 1
    ours = (entry for record in records for entry in _entries(record))
    for record_id, entry in enumerate(ours, first_id):
        if not has_frames:
            del entry["frames"]
        if not (only_active and entry["state"] == "completed"):
            entries.append(entry | {"record_id": record_id})
    entries.sort(key=lambda entry: entry["time_created_ns"])


def _dump_pickle(
    original: Callable[..., bytes],
    includeCollectives: bool | None = True,
    includeStackTraces: bool | None = True,
    onlyActive: bool | None = False,
    *arguments: Any,
    **keywords: Any,
) -> bytes:
    data = original(includeCollectives, includeStackTraces, onlyActive, *arguments, **keywords)
    if not (records := _records()):
        return data
    dump = pickle.loads(data)
    _add_groups(dump, records, int)
    if includeCollectives is not False:
        _add_entries(dump, records, bool(onlyActive), includeStackTraces is not False)
    return pickle.dumps(dump)


def _dump_json(
    original: Callable[..., bytes],
    includeCollectives: bool | None = True,
    onlyActive: bool | None = False,
    *arguments: Any,
    **keywords: Any,
) -> bytes:
    data = original(includeCollectives, onlyActive, *arguments, **keywords)
    if not (records := _records()):
        return data
    dump = json.loads(data)
    _add_groups(dump, records, str)
    if includeCollectives is not False:
        _add_entries(dump, records, bool(onlyActive), False)
    return json.dumps(dump).encode()


def _reset(original: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
    original(*arguments, **keywords)
    if _extension:
        _extension.clear_records()


def _write(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(stock._dump_fr_trace())  # type: ignore[attr-defined]


def dump_after_failure() -> None:
    """Once in a process. It never stands in the way of the failure's own exception."""
    prefix = _dump_prefix()
    if not prefix or os.getpid() in _pids_that_dumped or not (records := _records()):
        return
    _pids_that_dumped.add(os.getpid())
    rank = dist.get_rank() if dist.is_initialized() else records[-1].job_ranks[records[-1].rank]
    try:
        _write(Path(f"{prefix}{rank}"))
    except OSError as error:
        say_once(f"cannot write PyTorch's flight recorder: {error}")


# By the names of the functions in torch._C._distributed_c10d.
PATCHES: dict[str, Callable[..., Any]] = {
    "_dump_fr_trace": _dump_pickle,
    "_dump_nccl_trace": _dump_pickle,
    "_dump_fr_trace_json": _dump_json,
    "_dump_nccl_trace_json": _dump_json,
    "_reset_fr_trace": _reset,
    "_reset_fr_recording_nccl": _reset,
}
