// SPDX-License-Identifier: Apache-2.0
// Redirects the calls that another library makes through a table of function pointers.
#pragma once

#include <string_view>

namespace tensorlease::python {

/// Returns the entry through which a library from `dlopen` calls the function `name`, or null.
void** find_import(void* library, std::string_view name) noexcept;

/// Overwrites an entry in a table of `library`, even if the loader has made that read-only. Returns
/// false if the system forbids it.
bool redirect(void* library, void* const* entry, void* function) noexcept;

}  // namespace tensorlease::python
