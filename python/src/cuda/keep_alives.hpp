// SPDX-License-Identifier: Apache-2.0
// Keeps the library's threads from running a deleter in an interpreter that is exiting.
//
// A DLPack producer's deleter may take the GIL. During finalization that ends the thread inside the
// deleter, which aborts if the deleter is `noexcept`, and after finalization it crashes.
#pragma once

#include <memory>

namespace tensorlease::python {

/// Returns an owner of `keep_alive` that destroys it only if `stop_destroying_keep_alives` has not
/// been called. Otherwise the end of the process frees the memory.
std::shared_ptr<void> until_python_exits(std::shared_ptr<void> keep_alive);

/// Python's `atexit` calls this without the GIL. It waits for the deleters that are running.
void stop_destroying_keep_alives() noexcept;

}  // namespace tensorlease::python
