// SPDX-License-Identifier: Apache-2.0
// Keeps daemon threads from crashing the interpreter's exit.
//
// Before 3.14, Python ends a thread with `pthread_exit` if it asks for the GIL during finalization.
// That unwinds its stack, so C++ destructors drop Python objects without the GIL, or abort. Here
// such a thread sleeps until the process ends instead, as it does from 3.14 on. That holds for any
// thread with this module's code on its stack.
#pragma once

namespace tensorlease::python {

/// From now on it also holds for this thread wherever it is, as in torch's code, which gives up the
/// GIL even to free a tensor.
void park_this_thread_at_exit() noexcept;

}  // namespace tensorlease::python
