"""Opens users' data files, with a limit on size and a progress bar. Every failure is one clear message.

Text is decoded as the key `encoding` says, and no encoding is ever guessed.
"""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from rich.console import Console
from rich.filesize import decimal as format_bytes
from rich.progress import Progress

from fedsim.errors import InputError

MAX_FILE_BYTES = 2 * 10**9
WORTH_A_BAR = 5 * 10**6


@contextmanager
def decoding(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        tried = getattr(error, "encoding", "charmap")  # the code pages all go by this name
        what = "text in the given encoding" if tried == "charmap" else f"{tried.upper()} text"
        raise InputError(
            f'{path}: is not {what}; set encoding to the one that it was saved in, such as "cp1252" or '
            '"utf-16", or save it as UTF-8'
        ) from None


def codec_of(encoding: str) -> str:
    """Python's name for it. That for UTF-8 drops the byte-order mark that Windows writes."""
    name = codecs.lookup(encoding).name
    return "utf-8-sig" if name == "utf-8" else name


def decode(content: bytes, path: Path, encoding: str = "utf-8") -> str:
    with decoding(path):
        return content.decode(codec_of(encoding))


def as_text(file: BinaryIO, encoding: str = "utf-8") -> TextIO:
    return io.TextIOWrapper(file, codec_of(encoding))


def read_text(path: Path, encoding: str = "utf-8", limit: int = MAX_FILE_BYTES) -> str:
    with open_input(path, limit) as file:
        return decode(read_all(file, path, limit), path, encoding)


@contextmanager
def open_input(path: Path, limit: int = MAX_FILE_BYTES) -> Iterator[BinaryIO]:
    """The bar stays up until the block ends. A name that ends in .gz is unpacked."""
    try:
        if not path.is_file():
            raise InputError(f"{path}: {'is not a file' if path.exists() else 'no such file'}")
        size = path.stat().st_size
        if size > limit:
            raise InputError(f"{path}: has {format_bytes(size)}, and the limit is {format_bytes(limit)}")
        if size == 0:
            raise InputError(f"{path}: is empty")
        console = Console(stderr=True)
        bar = Progress(console=console, transient=True, disable=size < WORTH_A_BAR or not console.is_terminal)
        # The last part of the bar stands for the work that follows the reading.
        with decoding(path), bar, bar.open(path, "rb", total=int(size * 1.25), description="reading") as file:
            yield cast(BinaryIO, gzip.open(file)) if path.suffix.lower() == ".gz" else file  # noqa: SIM115
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def version_of(path: Path) -> tuple[int, int, int]:
    """Changes when the file does. As an argument, it keeps a cached reader from giving an outdated result."""
    status = path.stat() if path.exists() else None
    return (status.st_ino, status.st_ctime_ns, status.st_size) if status else (0, 0, 0)


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def first_bytes(file: BinaryIO, count: int) -> bytes:
    head = file.read(count)
    file.seek(0)
    return head


def first_lines(file: BinaryIO, encoding: str, size: int = 2**20) -> list[str]:
    """The lines in the first `size` bytes, with their ends. A line is cut only if it is the only one."""
    head = first_bytes(file, size)
    text = codecs.getincrementaldecoder(codec_of(encoding))().decode(head)
    lines = list(io.StringIO(text.removeprefix("\ufeff"), newline=""))
    return lines[:-1] if len(head) == size and len(lines) > 1 else lines


def read_all(file: BinaryIO, path: Path, limit: int) -> bytes:
    """For formats that are held in memory whole."""
    size = path.stat().st_size if path.is_file() else 0  # a member of an archive has no path of its own
    if size > limit or len(content := file.read(limit + 1)) > limit:
        raise InputError(f"{path}: a file of this format may have at most {format_bytes(limit)}")
    return content
