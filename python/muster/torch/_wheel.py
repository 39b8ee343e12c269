"""Puts a compiled backend into muster's wheel, for machines that have no compiler."""

import base64
import hashlib
import shutil
import tempfile
import zipfile
from pathlib import Path

from .._library import PACKAGE
from . import _build


def _name_in_wheel(path: Path) -> str:
    return path.relative_to(PACKAGE.parent).as_posix()


def _check_sources(wheel: zipfile.ZipFile) -> None:
    """A backend that was compiled from other sources would never be chosen."""
    names = set(wheel.namelist())
    for path in _build.inputs():
        name = _name_in_wheel(path)
        if name not in names or wheel.read(name) != path.read_bytes():
            raise ValueError(f"its {name} is not the installed one; install that wheel first")


def _record_of(name: str, data: bytes) -> bytes:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(data)}\n".encode()


def _copy_with(old: zipfile.ZipFile, path: Path, name: str, data: bytes) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        new.writestr(name, data)
        for member in old.infolist():
            is_record = member.filename.endswith(".dist-info/RECORD")
            new.writestr(member, (_record_of(name, data) if is_record else b"") + old.read(member))


def add_backend(path: Path) -> str:
    """The one for this Python and its PyTorch. Returns its name in the wheel."""
    with zipfile.ZipFile(path) as wheel, tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        _check_sources(wheel)
        backend = _build.build()
        name = _name_in_wheel(_build.PREBUILT / backend.name)
        if name not in wheel.namelist():
            copy = Path(scratch) / path.name
            _copy_with(wheel, copy, name, backend.read_bytes())
            shutil.copymode(path, copy)
            copy.replace(path)
    return name
