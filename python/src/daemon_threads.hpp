// SPDX-License-Identifier: Apache-2.0
// Keeps daemon threads from crashing the interpreter's exit.
//
// Before 3.14, Python ends a thread with `pthread_exit` if it asks for the GIL during finalization.
// This unwinds the thread's stack, so C++ destructors drop Python objects without the GIL, or
// abort. Instead, any thread with this module's code on its stack sleeps until the process ends, as
// every thread does from 3.14 on.
#pragma once

namespace tensorlease::python {

/// Makes the calling thread sleep at exit even if it is then outside this module. It may be in
/// torch, which gives up the GIL even to free a tensor.
void park_this_thread_at_exit() noexcept;

}  // namespace tensorlease::python
