"""Which storage a path or URL names."""

from __future__ import annotations

import errno
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

from merlin_arrow.errors import BackendUnavailableError, DataError
from merlin_arrow.io.remote_path import Location, RemotePath
from merlin_arrow.io.storage import Naming, Storage

PathLike = str | os.PathLike[str]

_URL = re.compile(
    r"""(?P<scheme>[a-z][a-z0-9+.:-]+)://
    # A password may hold slashes, but outside S3 digits and a slash are a port.
    (?P<user>(?:(?<=s3://)[^/@:]*:[^@]*@|[^/@:]*:(?!\d+/)[^@]*@)?(?:[^/?]*@)?)
    (?P<host>[^/?]*)
    (?P<path>.*?)
    # Any other question mark is a wildcard.
    (?P<query>\?[\w.-]+=.*)?""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_SECRET_OPTION = re.compile("sig|token|secret|key|pass|cred|auth", re.IGNORECASE)
_PYARROW_SCHEMES = {"s3", "gs", "gcs", "abfs", "abfss", "hdfs", "viewfs"}
_LOCAL_MODULES = {"pyarrow._fs", "fsspec.implementations.local"}


class Locator:
    """Turns paths and URLs into locations. Those in one bucket share a connection."""

    def __init__(self, filesystem: Any = None) -> None:
        kind = type(filesystem)
        is_local = kind.__name__ == "LocalFileSystem" and kind.__module__ in _LOCAL_MODULES
        self._filesystem = None if is_local else filesystem
        self._storages: dict[object, Storage] = {}

    def locate(self, given: PathLike) -> Location:
        text = _text(given)
        url = _URL.fullmatch(text)
        if self._filesystem is None and not _is_remote(url):
            return local_path(text)
        start = "/" if text.startswith("/") else ""
        key = url.group("scheme", "user", "host", "query") if url else start
        if key not in self._storages:
            self._storages[key] = _connect(url, start, self._filesystem)
        return RemotePath(self._storages[key], ()) / (url["path"] if url else text).lstrip("/")


def local_path(given: PathLike, remedy: str = "Use a local disk.") -> Path:
    """The absolute path of a local path or a `file://` URL. Any other URL is refused."""
    url = _URL.fullmatch(text := _text(given))
    if url and _is_remote(url):
        raise DataError(f"{url['scheme']}://{url['host']}{url['path']} is not a local path", remedy)
    plain = unquote(url["path"] + (url["query"] or "")) if url else text
    return Path(os.path.expanduser(plain)).absolute()  # Path's own fails on a name like ~draft


def _text(given: PathLike) -> str:
    if not (text := os.fsdecode(given)):
        raise FileNotFoundError(errno.ENOENT, "The path is empty", "")
    return text


def _is_remote(url: re.Match[str] | None) -> bool:
    return url is not None and url["scheme"].lower() != "file"


def _connect(url: re.Match[str] | None, start: str, filesystem: Any) -> Storage:
    from merlin_arrow.io.filesystems import ArrowRequests, requests_for  # loads pyarrow's clients

    if url is None:
        return Storage(requests_for(filesystem), Naming(start, start))
    if "::" in url["scheme"] or re.search(r"::\w+://", url[0]):
        raise ValueError("Chained URLs are not read: build the file system and pass filesystem=")
    scheme, user, host, query = url["scheme"].lower(), url["user"], url["host"], url["query"] or ""
    escaped = user and quote(user[:-1], safe="%:") + "@"
    naming = Naming(f"{scheme}://{host}/", f"{scheme}://{user}{host}/", query, _secrets(url))
    if filesystem is not None:
        requests = requests_for(filesystem)
        if isinstance(requests, ArrowRequests):
            naming = naming._replace(prefix=f"{host}/", suffix="")
        return Storage(requests, naming)
    try:
        if scheme in _PYARROW_SCHEMES:
            from pyarrow.fs import FileSystem

            filesystem, top = FileSystem.from_uri(f"{scheme}://{escaped}{host}/{query}")
            naming = naming._replace(prefix=top and top.rstrip("/") + "/", suffix="")
        else:
            from fsspec.core import url_to_fs

            filesystem, _ = url_to_fs(naming.address(()))
        return Storage(requests_for(filesystem), naming)
    except ImportError as error:
        failure: Exception = BackendUnavailableError(
            f"{scheme}:// URLs cannot be read: {naming.explain(error)}",
            "Run `pip install fsspec`, and install its package for this protocol.",
        )
    except Exception as error:  # each fsspec file system has error classes of its own
        failure = DataError(
            f"{naming.shown(())} cannot be opened: {naming.explain(error)}",
            "Correct the URL, or pass filesystem=.",
        )
    raise failure  # out here, so that the original, which may quote credentials, is not attached


def _secrets(url: re.Match[str]) -> tuple[str, ...]:
    """What no message may show, as it is written, escaped and unescaped."""
    user, query = url["user"].removesuffix("@"), (url["query"] or "").removeprefix("?")
    options = [value for key, value in parse_qsl(query) if _SECRET_OPTION.search(key)]
    written = filter(None, (user, user.partition(":")[2], query, *options))
    return tuple({x for text in written for x in (text, unquote(text), quote(text, safe="%:"))})
