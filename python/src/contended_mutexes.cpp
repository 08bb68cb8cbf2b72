// SPDX-License-Identifier: Apache-2.0
// Frees this module's `PyMutex`es, which are mostly nanobind's, in a forked child.
//
// Without a GIL, Python stops all other threads before it forks. A mutex can be handed to a waiting
// thread that is already stopped, and would then stay locked in the child. Such a thread has not
// changed what the mutex guards, so the child may simply reset the mutex.
#include <Python.h>

#ifdef Py_GIL_DISABLED

#include <pthread.h>

#include <mutex>

namespace tensorlease::python {

namespace {

// A thread's wait for a mutex. The waits form a list, whose nodes lie on the threads' stacks.
struct Wait {
  PyMutex* mutex;
  Wait* next;
};

constinit std::mutex waits_mutex;
constinit Wait* first_wait = nullptr;

void add(Wait& wait) noexcept {
  const std::lock_guard lock(waits_mutex);
  wait.next = first_wait;
  first_wait = &wait;
}

void remove(const Wait& wait) noexcept {
  const std::lock_guard lock(waits_mutex);
  Wait** link = &first_wait;
  while (*link != &wait) link = &(*link)->next;
  *link = wait.next;
}

void reset_in_child() noexcept {
  for (; first_wait != nullptr; first_wait = first_wait->next) *first_wait->mutex = PyMutex{};
  waits_mutex.unlock();
}

[[gnu::constructor]] void reset_mutexes_in_children() {
  pthread_atfork([] { waits_mutex.lock(); }, [] { waits_mutex.unlock(); }, reset_in_child);
}

}  // namespace

}  // namespace tensorlease::python

extern "C" void __real_PyMutex_Lock(PyMutex* mutex);

// The linker makes this the function that the module calls when it finds a mutex locked.
extern "C" void __wrap_PyMutex_Lock(PyMutex* mutex) {
  tensorlease::python::Wait wait{mutex, nullptr};
  tensorlease::python::add(wait);
  __real_PyMutex_Lock(mutex);
  tensorlease::python::remove(wait);
}

#endif
