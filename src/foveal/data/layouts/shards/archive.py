"""The samples of a shard. Neighbouring files whose names agree up to the first dot are one sample.

`tarfile` reads one member at a time. Its own loop takes a cut-off or damaged header for the end of the archive, and
keeps every header that it has met.
"""

import tarfile
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple, cast

from foveal.data.io.files import is_hidden, is_image_name
from foveal.data.io.images.members import Member
from foveal.data.layouts.shards.streams import Damaged, Stream, redacted
from foveal.errors import DatasetError
from foveal.text import printable

MAX_IMAGE_BYTES, MAX_TEXT_BYTES = 128 * 2**20, 2**20
CLASS_FIELDS = "cls", "class", "label"
TEXT_FIELDS = "txt", "text", "caption"
_FIELDS = *CLASS_FIELDS, *TEXT_FIELDS, "json"
_BLOCK = tarfile.BLOCKSIZE
_MAX_PADDING = 16 * 2**20  # More zeros are a hole that a download left, or never end.
_LARGEST = 2**40  # Of a file that is passed over.


class TarSample(NamedTuple):
    """A sample as it is stored."""

    shard: str
    key: str
    image: Member | None
    fields: dict[str, bytes]  # By suffix.
    end: int | None  # Where the next sample begins; None after the last.
    fault: str | None = None  # Why it cannot be used, and the cure.
    checksum: int = 0  # Of the image's bytes.

    @property
    def name(self) -> str:
        return printable(self.image or (f"{self.key} in {redacted(self.shard)}" if self.key else redacted(self.shard)))


def read_shard(
    address: str, start: int = 0, wanted: Callable[[], bool] = lambda: True
) -> Generator[TarSample, None, None]:
    with closing(Stream(address)) as stream:
        yield from samples_in(stream, start, wanted)


def samples_in(stream: Stream, start: int = 0, wanted: Callable[[], bool] = lambda: True) -> Iterator[TarSample]:
    """From the sample at byte `start`. One that begins while `wanted()` is false comes without its contents.

    Damage gives a last sample with a fault.
    """
    sample, name, keep = None, "", True
    try:
        for entry in _entries(stream, start):
            folder, slash, file = entry.name.rpartition("/")
            stem, _, suffix = file.partition(".")
            if is_hidden(file) or "__MACOSX" in folder or not (is_image_name(file) or suffix.lower() in _FIELDS):
                continue
            if sample and sample.key != folder + slash + stem:
                yield sample._replace(end=entry.offset)
                sample = None
            if sample is None:
                sample, keep = TarSample(stream.address, folder + slash + stem, None, {}, None), wanted()
            name = entry.name
            if keep:
                sample = _with_member(sample, stream, entry, suffix.lower())
    except Damaged as error:
        where = f", at or after {printable(name) or f'byte {start:,}'}" if name or start else ""
        fault = f"it {error}{where}. Copy or write it again, as a whole .tar file, or .tar.gz if it is compressed."
        sample = TarSample(stream.address, "", None, {}, None, fault)
    if sample:
        yield sample


def _with_member(sample: TarSample, stream: Stream, entry: tarfile.TarInfo, suffix: str) -> TarSample:
    pictured = suffix not in _FIELDS
    if pictured and sample.image and _rank(sample.image.name) <= _rank(entry.name):
        return sample
    if entry.size > (limit := MAX_IMAGE_BYTES if pictured else MAX_TEXT_BYTES):
        return sample._replace(fault=f"its .{printable(suffix)} is over the limit of {limit >> 20} MiB. Shrink it.")
    content = stream.read(entry.offset_data, entry.size)
    if pictured:
        image = Member(redacted(stream.address), entry.offset_data, entry.name, content)
        return sample._replace(image=image, checksum=entry.size << 32 | zlib.crc32(content))
    if suffix in sample.fields:
        return sample._replace(fault=f"it has two .{suffix} files. Give each sample a key of its own.")
    return sample._replace(fields=sample.fields | {suffix: content})


def _rank(name: str) -> tuple[int, bool]:
    """Of a sample's images, 7.jpg comes before 7.png, and both before 7.depth.png."""
    return name.rpartition("/")[2].count("."), not name.lower().endswith((".jpg", ".jpeg"))


def _entries(stream: Stream, offset: int) -> Iterator[tarfile.TarInfo]:
    """The plain files. Archives that were joined end to end are read as one."""
    zeros = 0
    while (block := stream.read(offset, _BLOCK, exactly=False)) or not zeros:
        if block and not block.strip(b"\0"):
            if (zeros := zeros + _BLOCK) > _MAX_PADDING:
                raise Damaged(f"has over {_MAX_PADDING >> 20} MiB of zeros between its files")
            offset += _BLOCK
            continue
        try:
            archive = tarfile.TarFile(fileobj=cast(Any, _Headers(stream, offset, block)), encoding="utf-8")
            entry = archive.next()
        except DatasetError:
            raise
        except (tarfile.TarError, ValueError, IndexError, RecursionError):
            entry = None
        if entry is None and not offset:
            raise Damaged("is not a tar file" if block else "is empty")
        # A sparse file's size is that of the file with its holes, so it is not 0, and does not bound what is stored.
        if not (entry and entry.size >= int(entry.issparse()) and offset < archive.offset <= offset + _LARGEST):
            raise Damaged("is cut short" if len(block) < _BLOCK else "is damaged")
        if entry.type in (tarfile.REGTYPE, tarfile.AREGTYPE) and not entry.issparse():
            yield entry
        offset, zeros = archive.offset, 0


class _Headers:
    """The file from which `tarfile` reads one member's headers. A stream cannot go back for their first block."""

    def __init__(self, stream: Stream, offset: int, block: bytes) -> None:
        self._stream, self._start, self._offset, self._block = stream, offset, offset, block

    def tell(self) -> int:
        return self._offset

    def seek(self, offset: int) -> None:
        self._offset = offset

    def read(self, count: int) -> bytes:
        offset, self._offset = self._offset, self._offset + count
        if not offset <= self._offset <= self._start + MAX_TEXT_BYTES:
            raise Damaged("is damaged")
        return self._block if offset == self._start else self._stream.read(offset, count)
