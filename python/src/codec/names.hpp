// SPDX-License-Identifier: Apache-2.0
// Python's identifiers: interning them, and finding a class by its name, as pickle does.
#pragma once

#include <string_view>

#include "objects.hpp"

namespace tensorlease::python {

/// Returns the interned `str` of a name. Recent names are cached, which saves decoding and hashing
/// the same attribute names for each message.
nb::object intern_name(std::string_view name);

/// Returns the object that has a qualified name in a module. Returns null if the module has not
/// been imported, or lacks that name.
nb::object find_imported(nb::handle module_name, std::string_view qualified_name);

}  // namespace tensorlease::python
