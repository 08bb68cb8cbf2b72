// SPDX-License-Identifier: Apache-2.0
// The two hooks that stop `pthread_exit`: a cleanup handler, and the personality routine.
#include "daemon_threads.hpp"

#include <Python.h>
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>
#include <unwind.h>

#include <memory>
#include <new>

// NOLINTBEGIN(readability-identifier-naming): the C library and the linker chose these names
extern "C" {
// These are glibc's older cleanup functions. Unlike the `pthread_cleanup_push` macro, they need not
// be paired in one block.
void _pthread_cleanup_push(_pthread_cleanup_buffer* buffer, void (*routine)(void*), void* argument);
void _pthread_cleanup_pop(_pthread_cleanup_buffer* buffer, int execute);

_Unwind_Reason_Code __real___gxx_personality_v0(int version, _Unwind_Action actions,
                                                _Unwind_Exception_Class kind,
                                                _Unwind_Exception* exception,
                                                _Unwind_Context* context);
}
// NOLINTEND(readability-identifier-naming)

namespace tensorlease::python {

namespace {

// One build serves Python 3.12, and the later versions that have renamed this function.
const auto is_finalizing = reinterpret_cast<int (*)()>(
    dlsym(RTLD_DEFAULT, Py_Version >= 0x030d0000 ? "Py_IsFinalizing" : "_Py_IsFinalizing"));

void park_if_finalizing(void* /*unused*/) {
  while (is_finalizing() != 0) pause();
}

// `pthread_exit` runs a cleanup handler that is not on the stack before it unwinds any frame.
class CleanupHandler {
 public:
  CleanupHandler() noexcept {
    if (buffer_) _pthread_cleanup_push(buffer_.get(), park_if_finalizing, nullptr);
  }
  ~CleanupHandler() {
    if (buffer_) _pthread_cleanup_pop(buffer_.get(), 0);
  }
  CleanupHandler(const CleanupHandler&) = delete;
  CleanupHandler& operator=(const CleanupHandler&) = delete;

 private:
  std::unique_ptr<_pthread_cleanup_buffer> buffer_{new (std::nothrow) _pthread_cleanup_buffer};
};

}  // namespace

void park_this_thread_at_exit() noexcept { static const thread_local CleanupHandler handler; }

}  // namespace tensorlease::python

// The linker makes this the routine that the unwinder asks about each frame of this module.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" _Unwind_Reason_Code __wrap___gxx_personality_v0(int version, _Unwind_Action actions,
                                                           _Unwind_Exception_Class kind,
                                                           _Unwind_Exception* exception,
                                                           _Unwind_Context* context) {
  if ((actions & _UA_FORCE_UNWIND) != 0) tensorlease::python::park_if_finalizing(nullptr);
  return __real___gxx_personality_v0(version, actions, kind, exception, context);
}
