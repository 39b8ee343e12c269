"""Keys and values that processes share."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int64, c_size_t, c_void_p

from ._library import Error, Status, c_integer, c_text, c_timeout, check, library
from ._waiting import run_aside

Value = bytes | bytearray | memoryview | str


class Connection:
    """A muster_store. Each call holds it, so that a close never overlaps one."""

    def __init__(self) -> None:
        self.handle = c_void_p()

    def __del__(self, close: Callable[[c_void_p], object] = library.muster_store_close) -> None:
        close(self.handle)


def _sized(value: Value) -> tuple[bytes, int]:
    data = value.encode() if isinstance(value, str) else memoryview(value).tobytes()
    return data, len(data)


def _wait_ms(timeout: float | None) -> int:
    return -1 if timeout is None else math.ceil(min(max(timeout, 0), 1e15) * 1000)


class Store:
    """A connection to the key-value store at `tcp://host:port` or `file:///path`.

    `timeout`, in seconds, is the deadline of connecting and of each request. A wait that is given
    no timeout of its own raises at that deadline. `port` is the TCP port, or None for a file.
    """

    def __init__(self, address: str, *, timeout: float | None = None) -> None:
        text, timeout_ms = c_text(address), c_timeout(timeout)
        self._open(lambda place: library.muster_store_connect(text, timeout_ms, place))

    @classmethod
    def serve(cls, address: str) -> Store:
        """Hosts a store at `tcp://host:port`. Port 0 picks a free one."""
        store = cls.__new__(cls)
        store._open(lambda place: library.muster_store_serve(c_text(address), place))
        return store

    def _open(self, open_into: Callable[[object], int]) -> None:
        connection = Connection()
        run_aside(lambda: check(open_into(byref(connection.handle))))
        self._connection: Connection | None = connection
        port = library.muster_store_port(connection.handle)
        self.port: int | None = None if port < 0 else port

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Disconnects. A hosted store stops once no group and no call under way uses it."""
        self._connection = None

    def _hold(self) -> Connection:
        if (connection := self._connection) is None:
            raise Error("the store is closed")
        return connection

    def _call(self, name: str, *arguments: object) -> bool:
        """False if a wait has run out."""
        connection = self._hold()
        try:
            status = getattr(library, f"muster_store_{name}")(connection.handle, *arguments)
            if status != Status.PENDING:
                check(status)
            return bool(status == Status.OK)
        finally:
            del connection  # or an exception's traceback would keep it open

    def _request(self, name: str, *arguments: object) -> bool:
        return run_aside(lambda: self._call(name, *arguments))

    def _fetch(self, name: str, *arguments: object) -> bytes | None:
        def fetch() -> bytes | None:
            value, length = c_void_p(), c_size_t()
            if not self._call(name, *arguments, value, length):
                return None
            data = ctypes.string_at(value, length.value)
            library.muster_store_free(value)
            return data

        return run_aside(fetch)

    def set(self, key: str, value: Value) -> None:
        """Sets the key. Text is stored as UTF-8."""
        self._request("set", c_text(key), *_sized(value))

    def get(self, key: str, timeout: float | None = None) -> bytes | None:
        """Waits for the key and returns its value, or None if `timeout` seconds pass first."""
        return self._fetch("get", c_text(key), _wait_ms(timeout))

    def wait(self, keys: Sequence[str], timeout: float | None = None) -> bool:
        """Returns True once all the keys are set, or False if `timeout` seconds pass first."""
        if isinstance(keys, str):
            raise TypeError("expected a list of keys, not a str")
        names = (c_char_p * len(keys))(*map(c_text, keys))
        return self._request("wait", names, len(keys), _wait_ms(timeout))

    def add(self, key: str, amount: int = 1) -> int:
        """Adds to a counter that starts at 0, and returns the total."""
        total = c_int64()
        self._request("add", c_text(key), c_integer(amount, 64), total)
        return total.value

    def compare_set(self, key: str, expected: Value, desired: Value) -> bytes:
        """Stores `desired` if the key holds `expected`, or if it is absent and that is empty.

        Returns the value that the key holds afterwards.
        """
        return self._fetch("compare_set", c_text(key), *_sized(expected), *_sized(desired)) or b""

    def remove(self, key: str) -> None:
        """Removes the key. An absent key is no error."""
        self._request("remove", c_text(key))
