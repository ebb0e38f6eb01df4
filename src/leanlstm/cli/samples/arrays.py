"""Reads .npy and .npz files. No pickle is loaded, and no size is believed before it is checked."""

import math
import tokenize
import zipfile
import zlib
from typing import IO

from numpy.lib import format as npy

from leanlstm.core.arrays import Array

MOST_BYTES = 4 << 30  # of all the samples together
MOST_COMPRESSION, ANY_COMPRESSION_BYTES = 500, 256 << 20  # zeros deflate by 1,000; real one-hot rows by a few hundred
HEADERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0, (3, 0): npy.read_array_header_2_0}
ZIP_ERRORS = (OSError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)  # the last, for a password


def read_npy(file: IO[bytes], size: int, room: int) -> Array:
    """`size` is that of the file, and `room` the most bytes to take."""
    try:
        shape, _, dtype = HEADERS[npy.read_magic(file)](file)
    except (KeyError, ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError):
        raise ValueError("its .npy header is damaged") from None
    if dtype.hasobject:
        raise ValueError(
            "it holds pickled objects, and to load those can run code; "
            "save samples of unequal length as a folder with a file for each"
        )
    if dtype.kind not in "biuf":
        raise ValueError(f"it holds {dtype}, and samples must be plain real numbers")
    if min(shape, default=1) < 1:
        raise ValueError(f"it is empty: its shape is {shape}")
    if (nbytes := math.prod(shape) * dtype.itemsize) > size - file.tell():
        raise ValueError(f"it is damaged or cut short: shape {shape} takes {nbytes:,} bytes, and it has {size:,}")
    if nbytes > room:
        raise ValueError(f"the samples take more than {MOST_BYTES >> 30} GiB; a few hundred of them are enough")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    found = {each.filename.removesuffix(".npy"): each for each in archive.infolist() if each.filename.endswith(".npy")}
    if not found:
        raise ValueError("it is a zip archive without NumPy arrays; save a spreadsheet as CSV, and tensors as .npy")
    return found


def read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, room: int) -> Array:
    try:
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others unpack without a bound
            raise ValueError("it is compressed in a way that NumPy does not write; save it again with numpy.savez")
        if member.file_size > max(ANY_COMPRESSION_BYTES, MOST_COMPRESSION * member.compress_size):
            raise ValueError(
                f"its {member.compress_size:,} bytes would unpack to {member.file_size:,}, as no real samples do; "
                "if they are real, save them with numpy.savez"
            )
        with archive.open(member) as file:
            return read_npy(file, member.file_size, room)
    except ValueError as error:
        raise ValueError(f"array {member.filename.removesuffix('.npy')}: {error}") from None
