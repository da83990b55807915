"""Download and verification of a public log."""

import gzip
import hashlib
import http.client
import os
import sys
import tempfile
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from tqdm import tqdm

from ppm_lightning.atomic_io import open_atomically
from ppm_lightning.errors import UserError
from ppm_lightning.logs.formats.archive import unpack
from ppm_lightning.logs.options import ReadOptions, check_size
from ppm_lightning.logs.read import read_log


def get_data_directory() -> Path:
    return Path(os.environ.get("PPM_DATA_DIR") or platformdirs.user_cache_dir("ppm_lightning")).expanduser()


@dataclass(frozen=True)
class Publication:
    """The source of a public log, and the checks of its download.

    Attributes:
        file: Its name in the data directory, where it is stored gzipped.
        citation: Who published it, and on what terms.
        url: Where to download it, if anywhere.
        sha256: The checksum of its uncompressed content, which is independent of the archive format.
        counts: Its numbers of cases and events, for a log whose published bytes are not known.
    """

    file: str
    citation: str
    url: str | None = None
    sha256: str | None = None
    counts: tuple[int, int] | None = None

    @property
    def path(self) -> Path:
        return get_data_directory() / self.file

    def fetch(self) -> Path:
        """Return the log's path, after downloading the log if it is missing."""
        if self.path.exists():
            return self.path
        advice = f"Put the file at {self.path}, or name your copy with `data.path`.\nSource: {self.citation}"
        if self.url is None:
            raise UserError(f"{self.file} has no download address. {advice}")
        print(f"Downloading {self.file}. If you publish results, cite: {self.citation}", file=sys.stderr)
        try:
            with tempfile.TemporaryDirectory() as directory:
                download = Path(directory) / self.file
                _download(self.url, download)
                content = self._verify_download(download)
        except (OSError, http.client.HTTPException, UserError) as error:
            raise UserError(f"Could not download {self.url}: {error}\n{advice}") from error
        with open_atomically(self.path) as temporary_path:
            temporary_path.write_bytes(gzip.compress(content, compresslevel=6))
        return self.path

    def _verify_download(self, download: Path) -> bytes:
        _, content = unpack(download, ReadOptions())
        if self.counts is None:
            if hashlib.sha256(content).hexdigest() != self.sha256:
                raise UserError("its checksum is not the published log's.")
        else:
            events = read_log(download).events
            if (events["case_id"].nunique(), len(events)) != self.counts:
                raise UserError("its numbers of cases and events are not the published log's.")
        return content


def _download(url: str, target: Path) -> None:
    with urllib.request.urlopen(url, timeout=30) as response, target.open("wb") as file:
        expected = response.length
        with tqdm(total=expected, unit="B", unit_scale=True, desc=target.name) as bar:
            while chunk := response.read(2**16):
                bar.update(file.write(chunk))
                check_size(file.tell(), file.tell())
        if expected and file.tell() < expected:
            raise UserError("the connection closed before the end of the file.")
