// SPDX-License-Identifier: Apache-2.0
// This file defines the values, barriers and mutexes that worker processes share.
#pragma once

#include <pthread.h>
#include <sys/mman.h>

#include <new>
#include <type_traits>
#include <utility>

#include "support/process.hpp"

namespace bench {

/// Holds a `T` that this process shares with the workers that it starts afterwards.
template <typename T>
class Shared {
  static_assert(std::is_trivially_destructible_v<T>);

 public:
  template <typename... Args>
  explicit Shared(Args&&... args) {
    void* page =
        mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    check_call(page != MAP_FAILED, "mmap");
    value_ = new (page) T{std::forward<Args>(args)...};
  }
  Shared(const Shared&) = delete;
  Shared& operator=(const Shared&) = delete;
  ~Shared() { munmap(value_, sizeof(T)); }

  T& operator*() const noexcept { return *value_; }
  T* operator->() const noexcept { return value_; }

 private:
  T* value_ = nullptr;
};

/// A barrier puts each of a fixed number of workers to sleep until all have arrived. It is
/// reusable.
class Barrier {
 public:
  explicit Barrier(unsigned workers) {
    pthread_barrierattr_t attributes;
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&*barrier_, &attributes, workers);
  }
  void wait() const { pthread_barrier_wait(&*barrier_); }

 private:
  Shared<pthread_barrier_t> barrier_;
};

/// This mutex works across worker processes.
class Mutex {
 public:
  Mutex() {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutex_init(&*mutex_, &attributes);
  }
  void lock() const { pthread_mutex_lock(&*mutex_); }
  void unlock() const { pthread_mutex_unlock(&*mutex_); }

 private:
  Shared<pthread_mutex_t> mutex_;
};

}  // namespace bench
