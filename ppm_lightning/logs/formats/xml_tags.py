"""An XML document as arrays of tags.

A log has millions of tags but few distinct ones. Expat validates the document without Python callbacks, and then
parses each distinct tag once. The nesting is computed with array operations.
"""

import re
from dataclasses import dataclass
from xml.parsers import expat
from xml.parsers.expat import errors

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ppm_lightning.errors import UserError
from ppm_lightning.logs.formats.archive import to_utf8
from ppm_lightning.logs.options import MAX_XML_DEPTH

# The only constructs in which "<" does not start a tag.
_UNPARSED = re.compile(rb"<!--.*?-->|<!\[CDATA\[.*?]]>|<\?.*?\?>", re.DOTALL)
_TAG = r"""^(?P<tag>(?:[^>"']|"[^"]*"|'[^']*')*)>"""
_DECLARED_ENCODING = re.compile(rb"""<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""")
_TRUNCATION_ERRORS = (errors.XML_ERROR_NO_ELEMENTS, errors.XML_ERROR_UNCLOSED_TOKEN, errors.XML_ERROR_PARTIAL_CHAR)
_CHUNK_BYTES, _CHUNK_TAGS = 2**24, 100_000


@dataclass
class Tags:
    """The start tags of a document, in order.

    Attributes:
        unique: A row per distinct tag: its `element` name, and its `key` and `value` (a classifier's `keys`).
        codes: For each tag, its row in `unique`.
        depths: For each tag, the number of enclosing elements.
    """

    unique: pd.DataFrame
    codes: np.ndarray
    depths: np.ndarray

    def match(self, *elements: str) -> np.ndarray:
        return self.unique["element"].isin(elements).to_numpy()[self.codes]


def check_xml(content: bytes, encoding: str | None) -> bytes:
    """Return `content` as UTF-8. Raises `UserError` if it is not well-formed, or has a DOCTYPE."""

    def reject_doctype(*_: object) -> None:
        raise UserError("The file has a DOCTYPE, which can expand entities without bound. A log needs none: remove it.")

    declaration = _DECLARED_ENCODING.match(content)
    try:
        content = to_utf8(content, encoding or (declaration[1].decode() if declaration else None)).lstrip()
    except LookupError as error:
        raise UserError(f"The file declares an {error}. Set `data.encoding`.") from error
    parser = expat.ParserCreate("utf-8")
    parser.StartDoctypeDeclHandler = reject_doctype
    try:
        parser.Parse(content, True)
    except expat.ExpatError as error:
        if errors.messages[error.code] in _TRUNCATION_ERRORS:
            raise UserError(
                f"The file is truncated: it stops at line {error.lineno} without closing the log. "
                "Download or export it again."
            ) from error
        raise UserError(f"The file is not valid XML ({error}). Correct that line, or export it again.") from error
    return content


def read_tags(content: bytes, encoding: str | None) -> Tags:
    content = _UNPARSED.sub(b"", check_xml(content, encoding))
    encoded = pa.chunked_array(_split_tags(content), pa.binary()).dictionary_encode()
    texts = pc.extract_regex(encoded.chunks[-1].dictionary.cast(pa.large_string()), _TAG).field("tag")
    codes = np.concatenate([chunk.indices.to_numpy() for chunk in encoded.chunks])
    is_end, is_empty = (test(texts, "/").to_numpy(zero_copy_only=False) for test in (pc.starts_with, pc.ends_with))
    steps = np.where(is_end, -1, ~is_empty).astype(np.int8)[codes]
    depths = np.cumsum(steps, dtype=np.int32) - steps
    if depths.max() >= MAX_XML_DEPTH:
        raise UserError(f"The XML is nested past the limit of {MAX_XML_DEPTH} levels. Export the log again.")
    is_start = steps >= 0
    return Tags(_parse_tags(texts.filter(~is_end)), (np.cumsum(~is_end) - 1)[codes[is_start]], depths[is_start])


def _split_tags(content: bytes) -> list[pa.Array]:
    """Return the text between each "<" and the next, in chunks."""
    chunks, start = [], content.index(b"<")
    while start < len(content):
        end = content.find(b"<", start + _CHUNK_BYTES)
        end = len(content) if end < 0 else end
        chunks.append(pc.split_pattern(pa.array([content[start + 1 : end]], pa.binary()), b"<").flatten())
        start = end
    return chunks


def _parse_tags(tags: pa.Array) -> pd.DataFrame:
    rows = []

    def collect_tag(element: str, attributes: dict[str, str]) -> None:
        rows.append(
            (element.rpartition(":")[2], attributes.get("key"), attributes.get("keys", attributes.get("value")))
        )

    parser = expat.ParserCreate("utf-8")
    parser.Parse("<tags>")
    parser.StartElementHandler = collect_tag
    for start in range(0, len(tags), _CHUNK_TAGS):
        parser.Parse("<" + "/><".join(pc.utf8_rtrim(tags[start : start + _CHUNK_TAGS], "/").to_pylist()) + "/>")
    parser.Parse("</tags>", True)
    return pd.DataFrame(rows, columns=["element", "key", "value"], dtype="str")
