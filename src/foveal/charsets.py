"""Which encoding a file's bytes are in."""

import codecs
import contextlib
import re

WESTERN = "cp1252"

_BYTE_ORDER_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it goes first.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_LATIN = (WESTERN, "cp1250", "cp1254", "cp1257", "iso8859-2", "mac-roman", "cp850")
_OTHER_SCRIPTS = (
    *("cp1251", "koi8-r", "cp866", "cp1253", "cp1255", "cp1256", "cp874"),
    *("cp932", "euc_jis_2004", "gb18030", "big5hkscs", "cp949"),
)
# Accents and signs come singly among ASCII letters. Whole words of other bytes, or Shift JIS's pairs, are no Latin.
_NOT_LATIN = re.compile(
    rb"[\x80-\xff]{4}|(?<![A-Za-z\x80-\xff])[\x81-\x9f\xa1-\xff]{2,3}(?![A-Za-z])|([\x81-\x8f].){2}"
)
_SAMPLE_BYTES = 2**20


def stated_encoding(raw: bytes, given: str | None = None) -> str | None:
    """By a byte-order mark, or else as `given`. UTF-16 with no mark shows in the zero half of each ASCII character."""
    marked = next((encoding for mark, encoding in _BYTE_ORDER_MARKS.items() if raw.startswith(mark)), None)
    even, odd = raw[0:2000:2].count(0), raw[1:2000:2].count(0)
    wide = ("utf-16-be" if even > odd else "utf-16-le") if max(even, odd) > len(raw[:2000]) / 8 else None
    return marked or (wide if given in (None, "utf-16") else None) or given


def detect_encoding(raw: bytes, expected: str | None = None) -> str:
    """For bytes that state none, and may stop inside a character. `expected` stands in for chardet's guess."""
    first = found.start() if (found := re.search(rb"[\x80-\xff]", raw)) else 0
    # The distinct cells that are not ASCII. Paths, numbers and repeated labels would drown them.
    cells = re.split(rb"[\r\n\t,;]", raw[max(0, first - 100) : first + _SAMPLE_BYTES])
    whole = cells[:-1] if len(raw) > first + _SAMPLE_BYTES and len(cells) > 1 else cells
    sample = b"".join(cell + b"\n" for cell in dict.fromkeys(whole) if not cell.isascii())
    plain = len(sample.decode("ascii", "ignore"))
    # UTF-8 that was damaged, or joined to a file in another encoding, is to be refused and not garbled.
    if b"\0" in raw or len(sample.decode(errors="ignore").encode()) - plain >= 0.76 * (len(sample) - plain):
        return "utf-8"
    if expected:
        with contextlib.suppress(UnicodeError):
            sample.decode(expected)
            return expected
    return _guess(sample)


def _guess(sample: bytes) -> str:
    import chardet

    is_latin = not _NOT_LATIN.search(sample)
    candidates = _LATIN if is_latin else _LATIN + _OTHER_SCRIPTS
    ranking = chardet.detect_all(sample, ignore_threshold=True, compat_names=False, include_encodings=candidates)
    best, western = ranking[0], sample.decode(WESTERN, "replace")
    alike = (x["confidence"] for x in ranking if sample.decode(x["encoding"] or WESTERN, "replace") == western)
    # Windows-1252 is by far the commonest. A few signs or accents, as in µg/m³, are no evidence against it.
    is_weak = best["confidence"] < max(2 * max(alike, default=0), 0.012 * is_latin)
    return WESTERN if is_weak and "\ufffd" not in western else best["encoding"] or WESTERN
