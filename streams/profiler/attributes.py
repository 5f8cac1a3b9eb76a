"""A row's attributes as one valid JSON object that holds no prompt."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from spanjoin.streams.common.errors import FormatError
from spanjoin.streams.formats.records import MAX_NESTING, check_nesting

MAX_ROW_BYTES = 700 * 2**10
"""Also the text that a record may always hold: under a broker's default limit of 1 MB, even if it hardly compresses."""

LONG_BYTES = 1024
"""A shorter text costs less to handle again than to recognise."""

PRIVATE_KEYS = frozenset(
    {
        *("text", "textinput", "textoutput", "prompt", "prompts", "prompt_text", "messages"),
        *("tokens", "token_ids", "prompt_token_ids", "output_token_ids", "input_ids", "output_ids"),
    }
)
# Text with none of these holds no private key, however it is spelt. Looking for one rare letter first is far faster.
_SUSPECT = [
    (b"\\", b"\\"),
    (b"x", b'"text'),
    (b"k", b'"tokens'),
    (b"m", b'"prompt'),
    (b"g", b'"messages'),
    (b"s", b"_ids"),
]
_SAMPLE = 64
_REMEMBERED_BYTES = 6 * 2**20
_ENTRY_BYTES = 200
_ONE_KIND_OF_BRACKET = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))


class _AnyObject(Struct, gc=False):
    """Decoding into it checks the syntax and builds nothing."""


_object = msgspec.json.Decoder(_AnyObject)


def joined_if_clean(texts: Sequence[bytes]) -> bytes | None:
    """The texts as a JSON array, if `clean` surely has nothing to change or refuse. The fast path."""
    if len(texts) > 1 and texts[0] == texts[-1] and texts.count(texts[0]) == len(texts):
        # Over half of a MindIE's rows have the same few attributes as all others of their name.
        return joined_if_clean(texts[:1]) and b"[%b%b]" % (texts[0], (b"," + texts[0]) * (len(texts) - 1))
    if len(texts) > _SAMPLE and 2 * len(set(texts[:_SAMPLE])) < _SAMPLE:  # and most others repeat a few
        return joined_if_clean(list(set(texts))) and b"[%b]" % b",".join(texts)
    lines, count = b"\n".join(texts), len(texts)
    if len(lines) > MAX_ROW_BYTES and max(map(len, texts)) > MAX_ROW_BYTES:
        return None
    array = b"[%b]" % b",".join(texts)
    # No JSON value holds "}\n{", so two broken rows cannot mend each other, as they could in an array.
    if b"\n" in array or (count > 1 and lines.count(b"}\n{") != count - 1):
        return None
    if not lines.isascii() or any(letter in lines and mark in lines for letter, mark in _SUSPECT):
        return None
    try:
        return array if _is_shallow(array, count) and len(_object.decode_lines(lines)) == count else None
    except msgspec.DecodeError:
        return None


def _is_shallow(array: bytes, count: int) -> bool:
    if array.find(b"[", 1) < 0 and array.count(b"{") - count < MAX_NESTING:
        return True
    brackets = array.translate(_ONE_KIND_OF_BRACKET, _NOT_STRUCTURE).replace(b'""', b"")
    for _ in range(MAX_NESTING):
        brackets = brackets.replace(b"[]", b"")
    return not brackets


def clean(text: bytes) -> bytes:
    """Return the object without its private keys and with null for NaN, or raise `FormatError`."""
    attrs = parse(text)
    try:
        cleaned = msgspec.json.encode(attrs)
    except UnicodeEncodeError as error:
        raise FormatError("bad_utf8", "its attributes hold half a character") from error
    if len(cleaned) > MAX_ROW_BYTES:
        raise FormatError("too_large", f"its attributes are over {MAX_ROW_BYTES} bytes")
    return cleaned


class _Cleaned:
    """What `clean` made of the latest long texts. Every rank repeats them, so each is checked once."""

    def __init__(self) -> None:
        self._newer: dict[bytes, tuple[bytes, bytes]] = {}
        self._older: dict[bytes, tuple[bytes, bytes]] = {}
        self._bytes = 0

    def __call__(self, text: bytes) -> bytes:
        key = text[::23]  # it touches nearly every id of a list, at a tenth of the cost of hashing all
        known = self._newer.get(key) or self._older.get(key)
        if known and known[0] == text:
            return known[1]
        cleaned = text if joined_if_clean([text]) else clean(text)
        if self._bytes > _REMEMBERED_BYTES / 2:
            self._newer, self._older, self._bytes = {}, self._newer, 0
        if len(text) <= MAX_ROW_BYTES:
            self._newer[key] = text, cleaned
            self._bytes += len(text) + _ENTRY_BYTES
        return cleaned


clean_once = _Cleaned()


def parse(text: bytes) -> dict[str, Any]:
    check_nesting(text)
    try:
        attrs = _lenient.decode(text.decode() or "{}")
    except UnicodeDecodeError as error:
        raise FormatError("bad_utf8", "its attributes are not UTF-8") from error
    except ValueError as error:
        raise FormatError("bad_json", "its attributes are not JSON") from error
    if not isinstance(attrs, dict):
        raise FormatError("bad_json", "its attributes are not a JSON object")
    return attrs


def _public(attrs: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in attrs.items() if key.rstrip("=") not in PRIVATE_KEYS}


# Unlike msgspec, the standard decoder takes Python's NaN and the raw line breaks that the C++ writer leaves in strings.
_lenient = json.JSONDecoder(object_hook=_public, strict=False)
