"""The bytes of a shard, from a file or a web address."""

import gzip
import os
import re
import time
import urllib.request
import zlib
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError

from foveal.data.io.files import naming_os_errors
from foveal.errors import DatasetError
from foveal.text import printable

WAITS = 0.0, 1.0, 4.0, 15.0  # Seconds before each further try. The first mends a connection that lay idle too long.
_TIMEOUT = 60
_NEAR = 4 * 2**20  # Up to here, reading on is quicker than a new request.
_TRANSIENT = 408, 425, 429, 500, 502, 503, 504


class Damaged(DatasetError):
    """The bytes arrived, and are not those of a whole shard. The message has the cause alone."""


def is_url(address: str) -> bool:
    return address.lower().startswith(("http://", "https://"))


def redacted(address: str) -> str:
    """Without a URL's password and query, which may be secrets."""
    return printable(re.sub(r"(?<=://)[^/]*@|[?#].*", "", address) if is_url(address) else address)


def base_name(address: str) -> str:
    return os.path.basename(redacted(address))


class _WebOnly(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, req: Any, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Any:
        return super().redirect_request(req, fp, code, msg, headers, newurl) if is_url(newurl) else None


class Download:
    """A file on a web server. After a failure it goes on from the same byte, by a range request if it can."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.size: int | None = None
        self._response: Any = None
        self._position = self._received = 0
        self._ranges = True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int) -> None:
        self._position = offset

    def read(self, count: int) -> bytes:
        for wait in (*WAITS, None):
            try:
                return self._read(count)
            except (OSError, HTTPException, ValueError) as error:
                self.close()
                cause, lasting = _diagnosed(error)
                if getattr(error, "code", None) == 416:  # Past the end.
                    return b""
            if lasting or wait is None:
                break
            time.sleep(wait)
        raise DatasetError(
            f"Cannot fetch {redacted(self.url)}{'' if lasting else f' in {len(WAITS) + 1} tries'}: {cause}. Check the "
            "address, who may read it, and the network. A run that had begun goes on with --resume."
        )

    def close(self) -> None:
        if self._response is not None:
            self._response.close()
        self._response = None

    def _read(self, count: int) -> bytes:
        gap = self._position - self._received
        if self._response is None or gap < 0 or (gap > _NEAR and self._ranges):
            self._connect()
        while self._received < self._position:
            if not self._receive(min(_NEAR, self._position - self._received)):
                return b""
        data = self._receive(count)
        self._position += len(data)
        return data

    def _receive(self, count: int) -> bytes:
        data = self._response.read(count)
        self._received += len(data)
        if len(data) < count and self._received < (self.size or 0):
            raise HTTPException(f"the connection broke at byte {self._received:,}")
        return data

    def _connect(self) -> None:
        self.close()
        headers = {"User-Agent": "foveal"} | ({"Range": f"bytes={self._position}-"} if self._position else {})
        request = urllib.request.Request(self.url, headers=headers)
        self._response = response = urllib.request.build_opener(_WebOnly).open(request, timeout=_TIMEOUT)
        part = re.match(r"bytes (\d+)-\d+/(\d+)?", response.headers.get("Content-Range", ""))
        self._ranges = bool(part) or not self._position
        self._received, self.size = (int(part[1]), int(part[2] or 0) or None) if part else (0, response.length)
        if self._received > self._position:
            raise HTTPException("the server sent another part of the file")


def _diagnosed(error: Exception) -> tuple[str, bool]:
    """The cause, without the address's secrets, and whether trying again is useless."""
    if isinstance(error, HTTPError):
        error.close()
        return f"the server answers {error.code} {error.reason}", error.code not in _TRANSIENT
    if isinstance(error, ValueError):
        return "it is not a valid address", True
    return str(getattr(error, "reason", error)), False


class Stream:
    """Offsets count the bytes of the tar file, after any decompression."""

    def __init__(self, address: str) -> None:
        self.address, packed = address, redacted(address).lower().endswith("gz")
        with naming_os_errors():
            self._raw: Any = Download(address) if is_url(address) else open(address, "rb")  # noqa: SIM115
        self._file = gzip.GzipFile(fileobj=self._raw, mode="rb") if packed else self._raw

    def read(self, offset: int, count: int, *, exactly: bool = True) -> bytes:
        try:
            self._file.seek(offset)
            if len(content := self._file.read(count)) < count and exactly:
                raise EOFError
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise Damaged("is cut short" if isinstance(error, EOFError) else "is not valid gzip data") from error
        except OSError as error:
            raise DatasetError(f"Cannot read {redacted(self.address)}: {error.strerror}. Check its disk.") from error
        return content

    def stored(self) -> tuple[int, int | None]:
        """How far the reading has come in the file as it is stored, and its size if that is known."""
        return self._raw.tell(), self._raw.size if is_url(self.address) else os.fstat(self._raw.fileno()).st_size

    def close(self) -> None:
        self._file.close()
        self._raw.close()


class Fetcher:
    """Reads members again by their places. It keeps the last shard open, so reading them in order is one stream."""

    _stream: Stream | None = None

    def read(self, address: str, offset: int, count: int) -> bytes:
        if self._stream is None or self._stream.address != address:
            self.close()
            self._stream = Stream(address)
        try:
            return self._stream.read(offset, count)
        except Damaged:
            raise DatasetError(f"{redacted(address)} has changed since it was first read. Restore it.") from None

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
        self._stream = None
