"""Where things stand in a zip file."""

import re
import struct
import zipfile
from typing import IO

# A zip ends with a record of 22 bytes, whose last two give the length of the comment that follows it.
END_RECORD = b"PK\x05\x06"
END_RECORD_BYTES = 22
NO_COMMENT = b"\0\0"
SEAL = re.compile(rb"\x22\0lightning-sharedemb crc32 ([0-9a-f]{8})")
"""It matches what :func:`seal` returns."""
_HEADER = struct.Struct("<26xHH")
"""The start of an entry, which ends with the lengths of its name and of its extra field."""
_LISTING = struct.Struct("<28xHHH12x")
"""The start of an entry's record in the directory, with the lengths of the three fields that follow."""
_CRC_IN_HEADER = 14
_CRC_IN_TRAILER = 4
_CRC_IN_LISTING = 16
_HAS_TRAILER = 0x08


def seal(crc: int) -> bytes:
    """Return what takes the place of an empty zip comment: a length and the text."""
    comment = b"lightning-sharedemb crc32 %08x" % crc
    return struct.pack("<H", len(comment)) + comment


def data_span(file: IO[bytes], entry: zipfile.ZipInfo) -> range:
    """Return the positions of an entry's contents."""
    file.seek(entry.header_offset)
    start = entry.header_offset + _HEADER.size + sum(_HEADER.unpack(file.read(_HEADER.size)))
    return range(start, start + entry.compress_size)


def crc_positions(file: IO[bytes]) -> dict[range, tuple[int, int]]:
    """Return, for the contents of each entry that has any, the two positions at which the file gives their CRC."""
    with zipfile.ZipFile(file) as archive:
        entries = archive.infolist()
        listing = archive.start_dir
    found = {}
    for entry in entries:
        if span := data_span(file, entry):
            if entry.flag_bits & _HAS_TRAILER:
                in_entry = span.stop + _CRC_IN_TRAILER
            else:
                in_entry = entry.header_offset + _CRC_IN_HEADER
            found[span] = in_entry, listing + _CRC_IN_LISTING
        file.seek(listing)
        listing += _LISTING.size + sum(_LISTING.unpack(file.read(_LISTING.size)))
    return found
