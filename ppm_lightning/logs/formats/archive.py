"""Reading a file's bytes: decompression within the size limits, and decoding."""

import gzip
import io
import zipfile
import zlib
from pathlib import Path
from typing import IO

from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_values
from ppm_lightning.logs.options import ReadOptions, check_size

_WORKBOOK_PART = "[Content_Types].xml"
_LOG_SUFFIXES = (".csv", ".tsv", ".xes", ".parquet", ".xlsx", ".gz", ".sqlite", ".jsonocel", ".xmlocel")


def unpack(path: Path, options: ReadOptions) -> tuple[str, bytes]:
    """Return the lower-case name and the decompressed content of the log in `path`. A workbook stays zipped."""
    try:
        packed_bytes = path.stat().st_size
        check_size(packed_bytes, packed_bytes)
        name, content = path.name.lower(), path.read_bytes()
        if content.startswith(b"PK\3\4"):
            name, content = _extract_member(name, content, options)
        if content.startswith(b"\x1f\x8b"):
            name, content = (
                name.removesuffix(".gz"),
                _read_limited(gzip.GzipFile(fileobj=io.BytesIO(content)), packed_bytes),
            )
    except FileNotFoundError:
        raise UserError("There is no such file. Check the path.") from None
    except (EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"The archive is damaged or truncated ({error}). Download or export it again.") from error
    except RuntimeError as error:  # zipfile raises it for a password or an unknown compression method.
        raise UserError(f"The archive cannot be opened ({error}). Unpack it first.") from error
    except OSError as error:
        raise UserError(f"The file cannot be read: {error.strerror}.") from error
    return name, content


def to_utf8(content: bytes, encoding: str | None) -> bytes:
    if encoding is None and b"\0" in content[:4]:  # UTF-16 without a byte order mark can be valid UTF-8.
        raise UserError("The file is not UTF-8 text. Set `data.encoding`, for example to utf-16-le.")
    try:
        return content.decode(encoding or "utf-8").removeprefix("\ufeff").encode()
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"Line {line_number} is not {encoding or 'UTF-8'} text. Save the file as UTF-8, or set `data.encoding`, "
            "for example to cp1252 (Windows) or utf-16."
        ) from None


def _extract_member(name: str, content: bytes, options: ReadOptions) -> tuple[str, bytes]:
    archive = zipfile.ZipFile(io.BytesIO(content))
    files = [file for file in archive.namelist() if not file.endswith("/") and not file.startswith("__MACOSX/")]
    if _WORKBOOK_PART in files:
        return name, content
    if options.sheet in files:
        files = [options.sheet]
    logs = [file for file in files if file.lower().endswith(_LOG_SUFFIXES)] or files
    if len(logs) != 1:
        raise UserError(f"The archive holds {format_values(logs) or 'no file'}. Set `data.sheet` to the log.")
    check_size(archive.getinfo(logs[0]).file_size, len(content))
    unpacked = _read_limited(archive.open(logs[0]), len(content))
    if unpacked.startswith(b"PK\3\4") and _WORKBOOK_PART not in zipfile.ZipFile(io.BytesIO(unpacked)).namelist():
        raise UserError(f"The zip archive holds another one, {logs[0]!r}. Unpack it first.")
    return logs[0].lower(), unpacked


def _read_limited(stream: IO[bytes] | gzip.GzipFile, packed_bytes: int) -> bytes:
    content = io.BytesIO()
    while chunk := stream.read(2**22):
        content.write(chunk)
        check_size(content.tell(), packed_bytes)
    return content.getvalue()
