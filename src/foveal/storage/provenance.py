"""Whether a file is a result that foveal wrote and nobody has changed since. `--overwrite` replaces no other.

A picture carries its digest in a comment. A mask's is in the picture that goes with it, so that a mask which is taken
into a data set is a result no longer. CSV and JSON have no room for one, so it is in a hidden file beside them.
"""

import hashlib
import os
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

PREVIEWS = "-overlay.jpg", "-overlay.png", "-overview.png"  # After the stem of a mask, a cloud or a completed image.
_COMMENT, _TAIL = re.compile(rb"foveal (?P<of>[0-9a-f]{16}) (?P<own>[0-9a-f]{16})"), 64


def _digest(content: bytes | Path) -> bytes:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()[:16].encode()
    with open(content, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16].encode()


def signed(picture: bytes, of: bytes | Path = b"") -> bytes:
    """A PNG or JPEG file with a last comment: the digests of the file that it shows, and of all its bytes so far."""
    text = b"foveal %b " % _digest(of)
    if picture.startswith(b"\xff\xd8"):
        start = picture[:-2] + b"\xff\xfe" + (2 + len(text) + 16).to_bytes(2) + text
        return start + _digest(start) + picture[-2:]
    chunk = b"tEXtComment\0" + text
    start = picture[:-12] + (len(chunk) - 4 + 16).to_bytes(4)
    chunk += _digest(start + chunk)
    return start + chunk + zlib.crc32(chunk).to_bytes(4) + picture[-12:]


def _shown_in(picture: Path) -> bytes | None:
    """The digest of the file that a signed picture shows."""
    if picture.suffix not in (".png", ".jpg") or not picture.is_file():
        return None
    content = picture.read_bytes()
    found = _COMMENT.search(content, max(0, len(content) - _TAIL))
    return found["of"] if found and found["own"] == _digest(content[: found.start("own")]) else None


def receipt_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.foveal")


def receipt(*contents: bytes | Path) -> bytes:
    return b"".join(_digest(content) + b"\n" for content in contents)


def disown(path: Path) -> None:
    """A list or an annotation file that is trained on is ground truth from then on."""
    with suppress(OSError, ValueError):  # A path such as "." has no name.
        receipt_of(path).unlink()


def adopted(masks: Iterable[Path]) -> dict[str, list[str]]:
    """For a run's record: the masks that `predict` wrote and that were trained on where they lie, as ground truth."""
    marks = sorted(mark_of(path) for path in masks if path.with_name(path.stem + PREVIEWS[0]).exists())
    return {"adopted": marks} if marks else {}


def mark_of(mask: Path) -> str:
    """A mask's digest. It includes the folder's name, since a later prediction elsewhere may have the same pixels."""
    return _digest(os.fsencode("/".join(mask.resolve().parts[-2:])) + mask.read_bytes()).decode()


def is_replaceable(path: Path) -> bool:
    """Also if there is nothing to lose."""
    if not os.path.exists(path):
        return True
    try:
        if not path.is_file():
            return False
        if not path.stat().st_size or _shown_in(path):
            return True
        known = [_shown_in(path.with_name(path.stem + ending)) for ending in PREVIEWS]
        known += receipt_of(path).read_bytes().split() if receipt_of(path).is_file() else []
        return any(known) and _digest(path) in known
    except OSError:
        return False
