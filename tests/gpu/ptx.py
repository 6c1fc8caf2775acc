"""Makes a built tree run as on a GPU that has no machine code in it, but for torch's kernels.

As a program, it has the driver compile one fatbin into its cache.
"""

import ctypes
import re
import shutil
import struct
import sys
from pathlib import Path

# A fatbin is a header, which ends in the size of the rest, and then one entry for each target.
MAGIC = struct.pack("<IHH", 0xBA55ED50, 1, 16)
HEADER = struct.Struct("<8sQ")
ENTRY = struct.Struct("<H2xIQ")  # Its kind, and the sizes of its own header and of its code.
PTX = 1

CARRIERS = (
    "libcovey.so",
    "python/covey/libcovey.so",
    "tests/test_endurance",
    "tests/test_every_kernel",
)


def fatbins_in(binary: bytes) -> list[bytes]:
    starts = [match.start() for match in re.finditer(re.escape(MAGIC), binary)]
    return [binary[at : at + HEADER.size + HEADER.unpack_from(binary, at)[1]] for at in starts]


def only_ptx(fatbin: bytes) -> bytes | None:
    """None for Hopper's own kernels, which have no PTX."""
    at = HEADER.size
    while at < len(fatbin):
        kind, header_bytes, code_bytes = ENTRY.unpack_from(fatbin, at)
        entry = fatbin[at : at + header_bytes + code_bytes]
        if kind == PTX:
            return HEADER.pack(MAGIC, len(entry)) + entry
        at += len(entry)
    return None


def strip_machine_code(library: bytes, carrier: bytes) -> bytes:
    """Rewrites the library's fatbins in place. A program may hold others, which are CUDA's."""
    for fatbin in set(fatbins_in(library)):  # A build for some dtypes repeats a stand-in.
        if ptx := only_ptx(fatbin):
            if fatbin not in carrier:
                raise ValueError("the built files hold different kernels: build again")
            carrier = carrier.replace(fatbin, ptx.ljust(len(fatbin), b"\0"))
    return carrier


def copy_tree(build: Path, copy: Path) -> list[Path]:
    """Returns a file for each fatbin that the driver must compile, the largest first."""
    shutil.copytree(build, copy, ignore=shutil.ignore_patterns("CMakeFiles", "*.fatbin*", "bench"))
    library = (build / "libcovey.so").read_bytes()
    for name in CARRIERS:
        (copy / name).write_bytes(strip_machine_code(library, (build / name).read_bytes()))
    fatbins = sorted(filter(None, map(only_ptx, fatbins_in(library))), key=len, reverse=True)
    paths = [copy / f"{number}.fatbin" for number in range(len(fatbins))]
    for path, fatbin in zip(paths, fatbins, strict=True):
        path.write_bytes(fatbin)
    return paths


def compile_into_cache(fatbin: bytes) -> None:
    """The same calls as the library's, so that it finds the result."""
    driver = ctypes.CDLL("libcuda.so.1")

    def call(function: str, *arguments: object) -> None:
        if result := driver[function](*arguments):
            sys.exit(f"FAIL {function} gave {result}")

    context, library, module = (ctypes.c_void_p() for _ in range(3))
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuLibraryLoadData", ctypes.byref(library), fatbin, None, None, 0, None, None, 0)
    call("cuLibraryGetModule", ctypes.byref(module), library)


if __name__ == "__main__":
    compile_into_cache(Path(sys.argv[1]).read_bytes())
