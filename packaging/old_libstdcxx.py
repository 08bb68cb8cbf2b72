# SPDX-License-Identifier: Apache-2.0
"""Writes a folder that, given with -L, makes a new GCC link against manylinux_2_28's libstdc++.

Usage: old_libstdcxx.py COMPILER FOLDER

The linker sees a stub that has only the old symbols, and then an archive with the few newer
functions. At run time the system's libstdc++ takes the stub's place. The library, the module and
torch therefore share one C++ runtime, which exceptions need in order to cross between them.
"""

import subprocess
import sys
from pathlib import Path

NEWEST = {"GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11)}
# These members of libstdc++.a have no state. A member that has any, such as eh_globals.o,
# globals_io.o or locale_init.o, would start a second runtime, and must never be listed.
NEWER_MEMBERS = [
    "eh_ptr.o",
    "floating_from_chars.o",
    "fs_ops.o",
    "fs_path.o",
    "functexcept.o",
    "snprintf_lite.o",
    "sstream-inst.o",
    "string-inst.o",
]
# These newer functions lie in members that have state, so they are written anew.
NEWER_SOURCE = """
#include <cxxabi.h>
#include <cstdlib>
#include <exception>
#include <ios>

// Since GCC 13, <iostream> refers to this symbol and leaves it to libstdc++ to set up the standard
// streams. An old libstdc++ expects its users to do that.
namespace std { void ios_base_library_init() {} }
static const std::ios_base::Init streams __attribute__((init_priority(101)));

// GCC 14 calls this function when an exception leaves a noexcept function.
extern "C" void __cxa_call_terminate(void* exception) noexcept {
  if (exception != nullptr) abi::__cxa_begin_catch(exception);
  std::terminate();
}

// eh_ptr.o calls this function, which libstdc++ does not export.
namespace __cxxabiv1 {
void __terminate(std::terminate_handler handler) noexcept {
  handler();
  std::abort();
}
}
"""
DIRECTIVES = {
    "FUNC": (".text", "%function"),
    "OBJECT": (".data", "%object"),
    "TLS": ('.section .tdata,"awT",%progbits', "%tls_object"),
}


def output_of(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True).strip()


def old_symbols(readelf: str, library: str) -> dict[str, tuple[str, str]]:
    """Maps each symbol of the old library to its type, and to its newest version there."""
    found = []
    for line in output_of(readelf, "--dyn-syms", "--wide", library).splitlines():
        match line.split():
            case [_, _, _, kind, _, _, section, symbol] if section.isdigit() and "@" in symbol:
                name, version = symbol.replace("@@", "@").split("@")
                family, _, digits = version.partition("_")
                if digits[0].isdigit():
                    number = tuple(map(int, digits.split(".")))
                    if number <= NEWEST[family]:
                        found.append((number, name, kind, version))
    return {name: (kind, version) for _, name, kind, version in sorted(found)}


def main(compiler: str, folder: Path) -> None:
    def file(name: str) -> str:
        return output_of(compiler, f"-print-file-name={name}")

    def run(*command: str) -> None:
        subprocess.run(command, cwd=folder, check=True)

    tool = compiler.removesuffix("g++")
    folder.mkdir(parents=True, exist_ok=True)
    assembly, versions = [], dict[str, str]()
    for name, (kind, version) in old_symbols(tool + "readelf", file("libstdc++.so")).items():
        section, type_ = DIRECTIVES[kind]
        assembly.append(f"{section}\n.globl {name}\n.type {name}, {type_}\n.size {name}, 8\n")
        assembly.append(f"{name}: .quad 0\n")
        versions[version] = versions.get(version, "") + f"  {name};\n"
    (folder / "stub.s").write_text("".join(assembly))
    (folder / "stub.map").write_text("".join(f"{v} {{\n{n}}};\n" for v, n in versions.items()))
    run(
        *(compiler, "-shared", "-nostdlib", "stub.s", "-o", "stub.so"),
        "-Wl,-soname=libstdc++.so.6,--version-script=stub.map,-z,noexecstack",
    )

    (folder / "newer.cpp").write_text(NEWER_SOURCE)
    run(compiler, "-O2", "-fPIC", "-c", "newer.cpp")
    run(tool + "ar", "x", file("libstdc++.a"), *NEWER_MEMBERS)
    (folder / "newer.a").unlink(missing_ok=True)
    run(tool + "ar", "rcs", "newer.a", "newer.o", *NEWER_MEMBERS)
    (folder / "libstdc++.so").write_text("GROUP(stub.so newer.a)\n")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
