# SPDX-License-Identifier: Apache-2.0
"""Damages a good abi3 wheel in each way that packaging/audit.py must notice.

tests/wheel/audit.sh runs this file, and names the wheel in the variable WHEEL.
"""

import os
import re
import zipfile
from pathlib import Path

import audit
import pytest
from audit import COMMAND, LIBRARY, MODULE

WHEEL = Path(os.environ["WHEEL"])


def replace(pattern, old, new):
    """Changes a string in a file, and leaves all offsets as they are."""

    def damage(entry, data):
        if not re.fullmatch(pattern, entry.filename):
            return data
        assert old in data and len(new) <= len(old)
        return data.replace(old, new.ljust(len(old), b"\0"))

    return damage


def rename(pattern, name):
    def damage(entry, data):
        entry.filename = re.sub(pattern, name, entry.filename)
        return data

    return damage


def clear_modes(entry, data):
    entry.external_attr = 0o644 << 16
    return data


def for_another_machine(entry, data):
    return data[:18] + b"\x15\0" + data[20:] if re.fullmatch(COMMAND, entry.filename) else data


CASES = {
    "a newer glibc": (
        audit.check_manylinux,
        replace(LIBRARY, b"GLIBC_2.17", b"GLIBC_2.34"),
        "does not fit manylinux_2_28",
    ),
    "a newer libstdc++": (
        audit.check_manylinux,
        replace(MODULE, b"GLIBCXX_3.4.21", b"GLIBCXX_3.4.26"),
        "does not fit manylinux_2_28",
    ),
    "an unstable function": (
        audit.check_stable_abi,
        replace(MODULE, b"PyErr_SetString\0", b"PyCell_New\0"),
        "PyCell_New",
    ),
    "a function of a newer Python": (
        audit.check_stable_abi,
        replace(MODULE, b"PyObject_GetAttrString\0", b"PyDict_GetItemRef\0"),
        "PyDict_GetItemRef",
    ),
    "no command": (audit.check_contents, rename(COMMAND, "other"), "must have one command"),
    "a grafted library": (
        audit.check_contents,
        rename(LIBRARY, "tensorlease.libs/libprotobuf.so"),
        "bundles tensorlease.libs/libprotobuf.so",
    ),
    "a command that cannot run": (audit.check_contents, clear_modes, "is not executable"),
    "a module for one Python": (
        audit.check_contents,
        rename(r"\.abi3\.", ".cpython-312-x86_64-linux-gnu."),
        "does not fit the wheel's tags",
    ),
    "no CUDA": (audit.check_cuda, replace(LIBRARY, b"cuGetProcAddress", b"x"), "no CUDA support"),
    "another machine": (audit.check_loading, for_another_machine, "is not for"),
    "another library": (
        audit.check_loading,
        replace(LIBRARY, b"libgcc_s.so.1", b"libz.so.1"),
        "needs libz.so.1",
    ),
    "a folder of the build": (
        audit.check_loading,
        replace(MODULE, b"$ORIGIN", b"/build"),
        "searches for libraries in /build",
    ),
    "protobuf's symbols": (
        audit.check_symbols,
        replace(LIBRARY, b"_ZN11tensorlease6", b"_ZN6google8protob"),
        "exports _ZN6google8protob",
    ),
    "libuv's symbol": (
        audit.check_symbols,
        replace(MODULE, b"PyInit__native", b"uv_run"),
        "exports uv_run",
    ),
    "an unresolved function": (
        audit.check_symbols,
        replace(MODULE, b"PyErr_SetString\0", b"_ZSt5newerv\0"),
        "needs _ZSt5newerv",
    ),
    "a second C++ runtime": (
        audit.check_symbols,
        replace(MODULE, b"__cxa_throw\0", b"abort\0"),
        "a C++ runtime of its own",
    ),
    "no licence": (
        audit.check_licences,
        rename("protobuf.txt", "other.txt"),
        "lacks the licence third_party/licenses/protobuf.txt",
    ),
    "a false licence expression": (
        audit.check_licences,
        replace(".*/METADATA", b"BSL-1.0", b"Unicode"),
        "licence expression",
    ),
}


def test_the_good_wheel_passes():
    assert audit.main([str(WHEEL)]) is None


def test_every_check_has_a_case():
    assert {check for check, _, _ in CASES.values()} == set(audit.CHECKS)


@pytest.mark.parametrize(("check", "damage", "words"), CASES.values(), ids=CASES)
def test_damage_is_reported(tmp_path, check, damage, words):
    path = tmp_path / WHEEL.name
    with zipfile.ZipFile(WHEEL) as good, zipfile.ZipFile(path, "w") as bad:
        for entry in good.infolist():
            bad.writestr(entry, damage(entry, good.read(entry)), zipfile.ZIP_STORED)
    assert words in "\n".join(check(audit.Wheel.read(path)))
