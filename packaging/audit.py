# SPDX-License-Identifier: Apache-2.0
"""Checks that wheels are fit to publish, and prints every fault that it finds.

Usage: audit.py WHEEL...
"""

import email
import io
import json
import re
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile

MODULE = r"tensorlease/_native\.[\w-]+\.so"
LIBRARY = r"tensorlease/libtensorlease\.so\.\d+"
COMMAND = r"tensorlease-[^/]+\.data/scripts/tensorlease"
MACHINES = {"x86_64": "EM_X86_64", "aarch64": "EM_AARCH64"}
LARGEST_PAGES = {"x86_64": 4 << 10, "aarch64": 64 << 10}
ALLOWED_LIBRARIES = r"(lib(c|dl|m|pthread|rt|stdc\+\+|gcc_s|tensorlease)|ld-linux-[\w-]+)\.so\.\d+"
OWN_SYMBOL = r"PyInit__native|_Z(T[ISV])?N[KOR]*11tensorlease.*"
# The parts that third_party/README.md lists: each one's file, and its name in the licence
# expression. That page says why two are not named there.
LICENCES = {
    "LICENSE": "Apache-2.0",
    "third_party/dlpack/LICENSE": "Apache-2.0",
    "third_party/licenses/boost.txt": "BSL-1.0",
    "third_party/licenses/cli11.txt": "BSD-3-Clause",
    "third_party/licenses/gcc-runtime.txt": None,
    "third_party/licenses/nanobind.txt": "BSD-3-Clause",
    "third_party/licenses/nlohmann-json.txt": "MIT",
    "third_party/licenses/nvidia-cuda-headers.txt": None,
    "third_party/licenses/protobuf.txt": "BSD-3-Clause",
    "third_party/licenses/robin-map.txt": "MIT",
}


@dataclass
class Wheel:
    path: Path
    arch: str
    files: dict[str, bytes]
    modes: dict[str, int]
    binaries: dict[str, ELFFile]

    @staticmethod
    def read(path: Path) -> "Wheel":
        with zipfile.ZipFile(path) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
            modes = {entry.filename: entry.external_attr >> 16 for entry in archive.infolist()}
        binaries = {n: ELFFile(io.BytesIO(d)) for n, d in files.items() if d[:4] == b"\x7fELF"}
        arch = "aarch64" if path.stem.endswith("aarch64") else "x86_64"
        return Wheel(path, arch, files, modes, binaries)

    def named(self, pattern: str) -> list[str]:
        return [name for name in self.files if re.fullmatch(pattern, name)]


def section(binary: ELFFile, name: str) -> Any:
    return binary.get_section_by_name(name)


def run_tool(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, "-m", *arguments], capture_output=True, text=True)


def check_manylinux(wheel: Wheel) -> Iterator[str]:
    if f"manylinux_2_28_{wheel.arch}" not in wheel.path.name:
        yield "its name lacks the tag manylinux_2_28"
    result = run_tool("auditwheel", "show", "--json", wheel.path)
    if result.returncode != 0:
        yield f"auditwheel failed: {result.stdout}{result.stderr}"
        return
    tag = re.fullmatch(r"manylinux_2_(\d+)_\w+", json.loads(result.stdout)["overall_tag"])
    if not tag or int(tag[1]) > 28:
        yield f"auditwheel finds that it does not fit manylinux_2_28: {result.stdout}"


def check_stable_abi(wheel: Wheel) -> Iterator[str]:
    if "-abi3-" in wheel.path.name:
        result = run_tool("abi3audit", "--strict", "--verbose", wheel.path)
        if result.returncode != 0:
            yield f"abi3audit failed: {result.stdout}{result.stderr}"


def check_contents(wheel: Wheel) -> Iterator[str]:
    for noun, pattern in ("module", MODULE), ("library", LIBRARY), ("command", COMMAND):
        if len(wheel.named(pattern)) != 1:
            yield f"it must have one {noun}, and has {wheel.named(pattern)}"
    for name in wheel.binaries.keys() - wheel.named(f"{MODULE}|{LIBRARY}|{COMMAND}"):
        yield f"it bundles {name}"
    for name in wheel.named(COMMAND):
        if not wheel.modes[name] & 0o100:
            yield f"{name} is not executable"
    # Python imports a module only if the end of its name fits.
    abi = wheel.path.name.split("-")[3]
    ending = "abi3" if abi == "abi3" else f"cpython-{abi[2:]}-{wheel.arch}-linux-gnu"
    for name in wheel.named(MODULE):
        if name != f"tensorlease/_native.{ending}.so":
            yield f"{name} does not fit the wheel's tags"


def check_cuda(wheel: Wheel) -> Iterator[str]:
    # Only the code that loads the driver has this name.
    for name in wheel.named(f"{LIBRARY}|{COMMAND}"):
        if b"cuGetProcAddress_v2" not in wheel.files[name]:
            yield f"{name} has no CUDA support"


def check_loading(wheel: Wheel) -> Iterator[str]:
    for name, binary in wheel.binaries.items():
        if binary["e_machine"] != MACHINES[wheel.arch]:
            yield f"{name} is not for {wheel.arch}"
        if any(s["p_align"] < LARGEST_PAGES[wheel.arch] for s in binary.iter_segments("PT_LOAD")):
            yield f"{name} cannot be loaded with pages of {LARGEST_PAGES[wheel.arch]} bytes"
        for tag in section(binary, ".dynamic").iter_tags():
            kind = tag["d_tag"]
            if kind == "DT_NEEDED" and not re.fullmatch(ALLOWED_LIBRARIES, tag.needed):
                yield f"{name} needs {tag.needed}"
            if kind in ("DT_RPATH", "DT_RUNPATH"):
                folders = tag.rpath if kind == "DT_RPATH" else tag.runpath
                if folders != "$ORIGIN":
                    yield f"{name} searches for libraries in {folders}"


def check_symbols(wheel: Wheel) -> Iterator[str]:
    for name, binary in wheel.binaries.items():
        versions = section(binary, ".gnu.version")
        imports = set()
        for index, symbol in enumerate(section(binary, ".dynsym").iter_symbols()):
            binding = symbol["st_info"]["bind"]
            if symbol["st_shndx"] == "SHN_UNDEF":
                imports.add(symbol.name)
            # A version marks what comes from glibc or the C++ runtime, and auditwheel checks it.
            has_version = isinstance(versions.get_symbol(index)["ndx"], int)
            if binding == "STB_LOCAL" or re.fullmatch(OWN_SYMBOL, symbol.name):
                continue
            if symbol["st_shndx"] != "SHN_UNDEF":
                # A program holds the copies of glibc's variables that it uses, such as stdout.
                if not (has_version and re.fullmatch(COMMAND, name)):
                    yield f"{name} exports {symbol.name}"
            elif not (has_version or binding == "STB_WEAK" or re.match("_?Py", symbol.name)):
                yield f"{name} needs {symbol.name}, which no library provides"
        if not re.fullmatch(COMMAND, name) and "__cxa_throw" not in imports:
            yield f"{name} has a C++ runtime of its own"


def check_licences(wheel: Wheel) -> Iterator[str]:
    (name,) = wheel.named(r"[^/]+\.dist-info/METADATA")
    expression = email.message_from_bytes(wheel.files[name]).get("License-Expression", "")
    if set(expression.split(" AND ")) != set(LICENCES.values()) - {None}:
        yield f"its licence expression {expression!r} is not that of its parts"
    for file in LICENCES:
        if not wheel.files.get(name.replace("METADATA", f"licenses/{file}")):
            yield f"it lacks the licence {file}"


CHECKS = (
    check_manylinux,
    check_stable_abi,
    check_contents,
    check_cuda,
    check_loading,
    check_symbols,
    check_licences,
)


def main(paths: list[str]) -> str | None:
    if not paths:
        return __doc__
    wheels = [Wheel.read(Path(path)) for path in paths]
    faults = [f"{w.path.name}: {fault}" for w in wheels for check in CHECKS for fault in check(w)]
    return "\n".join(faults) or None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
