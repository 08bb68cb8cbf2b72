// SPDX-License-Identifier: Apache-2.0
// The guard, which `TENSORLEASE_GUARD=1` turns on to find stray writes and stale reads.
//
// A guarded member maps its domain's file a second time, read-only. A guarded handle points into
// that mapping, so a write through it faults, while other handles to the storage stay writable.
#pragma once

#include <string>

#include "tensorlease/export.hpp"
#include "tensorlease/storage.hpp"

namespace tensorlease::detail {

/// Reads `TENSORLEASE_GUARD`. Throws `InvalidArgument` for a bad value.
bool is_guard_requested();

/// Returns whether this process has ever opened a domain with the guard on.
TENSORLEASE_API bool has_used_guard() noexcept;

/// Returns a guarded handle to a host storage of a guarded member. `origin` names the channel in
/// the report of a write, and must be safe for a terminal.
Storage guard_storage(const Storage& storage, const std::string& origin);

/// Returns the state of the storage's writable handles, which is `local` unless that is guarded.
LocalHold& unguarded(LocalHold& local) noexcept;

/// Puts the guard's handler of SIGSEGV in front of any handler that has been installed since.
TENSORLEASE_API void install_guard_handler() noexcept;

/// Tells the guard's handler where a program of another language is. Both functions are called in
/// that handler, on the thread that wrote.
struct StackPrinter {
  bool (*has_stack)() noexcept;
  /// Writes the thread's stack to standard error, or every stack if the thread has none.
  void (*print)() noexcept;
};

/// The printer must never be destroyed.
TENSORLEASE_API void set_stack_printer(const StackPrinter& printer) noexcept;

/// Makes the guard's report also go to the file that is standard error now, for a program that
/// redirects standard error later. Only the first call has an effect.
TENSORLEASE_API void keep_standard_error() noexcept;

}  // namespace tensorlease::detail
