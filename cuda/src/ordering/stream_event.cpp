// SPDX-License-Identifier: Apache-2.0
// The pools of counters and events, and the recording and polling of a `StreamEvent`.
#include "ordering/stream_event.hpp"

#include <sys/mman.h>

#include <atomic>
#include <bit>
#include <cerrno>
#include <deque>
#include <mutex>

#include "tensorlease/core/machine.hpp"
#include "tensorlease/core/region.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

enum class EventKind : std::uint8_t { counter, event, interprocess_event };

// A reusable CUDA event, or a counter in host memory that a stream sets to `target`.
struct PooledEvent {
  const Gpu* gpu = nullptr;
  EventKind kind = EventKind::event;
  std::atomic<std::uint32_t>* counter = nullptr;
  CUdeviceptr counter_address = 0;
  std::uint32_t target = 0;
  CUevent event = nullptr;
  CUipcEventHandle handle{};
};

namespace {

// Some drivers allow only about 22,000 interprocess events in all.
constexpr std::size_t max_interprocess_events = 1000;
// A pool grows by this many events, so that a steady flow of messages creates events only once.
constexpr int events_at_once = 20;

// The events of one kind on one device.
struct EventPool {
  void add(const PooledEvent& pooled) {
    free.reserve(std::bit_ceil(all.size() + 1));  // Then `give_back` cannot fail.
    free.push_back(&all.emplace_back(pooled));
  }

  std::mutex mutex;
  std::deque<PooledEvent> all;
  std::vector<PooledEvent*> free;
};

EventPool& pool_of(const Gpu& gpu, EventKind kind) {
  static auto* const pools = new std::vector<std::array<EventPool, 3>>(gpus().size());
  return (*pools)[gpu.ordinal][static_cast<int>(kind)];
}

void add_counters(const Gpu& gpu, EventPool& pool) {
  const std::size_t size = page_size();
  void* page = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) throw_system_error("cannot map a page of counters", errno);
  madvise(page, size, MADV_DONTFORK);
  CUdeviceptr address = 0;
  try {
    driver().register_host(page, size, CU_MEMHOSTREGISTER_DEVICEMAP);
    driver().get_device_pointer(&address, page, 0);
  } catch (const Error&) {
    driver().unregister_host.attempt(page);
    munmap(page, size);
    throw;
  }
  auto* counters = static_cast<std::atomic<std::uint32_t>*>(page);
  for (std::size_t i = 0; i < size / sizeof *counters; ++i) {
    pool.add({&gpu, EventKind::counter, counters + i, address + i * sizeof *counters});
  }
}

void add_event(const Gpu& gpu, EventKind kind, EventPool& pool) {
  PooledEvent pooled{&gpu, kind};
  const bool shared = kind == EventKind::interprocess_event;
  driver().create_event(&pooled.event,
                        CU_EVENT_DISABLE_TIMING | (shared ? CU_EVENT_INTERPROCESS : 0));
  try {
    if (shared) driver().export_event(&pooled.handle, pooled.event);
  } catch (const Error&) {
    driver().destroy_event.retry(pooled.event);
    throw;
  }
  pool.add(pooled);
}

// NOLINTNEXTLINE(bugprone-exception-escape): the driver was loaded when the event was made
void give_back(PooledEvent* pooled) noexcept {
  EventPool& pool = pool_of(*pooled->gpu, pooled->kind);
  const std::lock_guard lock(pool.mutex);
  pool.free.push_back(pooled);
}

// Takes an event from its pool and passes it to `record`. Returns null if the pool is at its limit.
template <typename Record>
PooledEvent* take(const Gpu& gpu, EventKind kind, Record record) {
  EventPool& pool = pool_of(gpu, kind);
  std::unique_lock lock(pool.mutex);
  if (pool.free.empty()) {
    if (kind == EventKind::interprocess_event && pool.all.size() == max_interprocess_events)
      return nullptr;
    const ContextGuard guard(gpu);
    if (kind == EventKind::counter) add_counters(gpu, pool);
    for (int i = 0; kind != EventKind::counter && i < events_at_once; ++i)
      add_event(gpu, kind, pool);
  }
  PooledEvent* pooled = pool.free.back();
  pool.free.pop_back();
  lock.unlock();
  try {
    record(*pooled);
  } catch (...) {
    give_back(pooled);
    throw;
  }
  return pooled;
}

PooledEvent* take_event(const Gpu& gpu, EventKind kind, CUstream stream) {
  return take(gpu, kind,
              [stream](PooledEvent& pooled) { driver().record_event(pooled.event, stream); });
}

}  // namespace

bool counters_are_allowed() {
  const std::string choice = environment("TENSORLEASE_CUDA_FENCE").value_or("counter");
  if (choice != "counter" && choice != "event") {
    throw InvalidArgument(
        cat("TENSORLEASE_CUDA_FENCE is ", quote(choice), ", but must be counter or event"));
  }
  return choice == "counter";
}

StreamEvent StreamEvent::on_stream(const Gpu& gpu, CUstream stream, bool by_counter) {
  try {
    if (by_counter) {
      return StreamEvent(take(gpu, EventKind::counter, [stream](PooledEvent& pooled) {
        driver().write_value(stream, pooled.counter_address, ++pooled.target, 0);
      }));
    }
  } catch (const Error&) {
    // Fall back on an event, which only costs more driver calls.
  }
  return StreamEvent(take_event(gpu, EventKind::event, stream));
}

StreamEvent StreamEvent::on_context(const Gpu& gpu) {
  return StreamEvent(take(gpu, EventKind::event, [&gpu](PooledEvent& pooled) {
    driver().record_context(context_of(gpu), pooled.event);
  }));
}

void StreamEvent::record_context_again() {
  driver().record_context(context_of(*pooled_->gpu), pooled_->event);
}

std::optional<StreamEvent> StreamEvent::interprocess(const Gpu& gpu, CUstream stream) {
  PooledEvent* pooled = take_event(gpu, EventKind::interprocess_event, stream);
  return pooled != nullptr ? std::optional(StreamEvent(pooled)) : std::nullopt;
}

StreamEvent::~StreamEvent() { static_cast<void>(has_passed()); }

bool StreamEvent::has_passed() noexcept {
  if (pooled_ == nullptr) return true;
  bool passed = false;
  if (pooled_->kind == EventKind::counter) {
    passed = pooled_->counter->load() == pooled_->target;
  } else {
    call_with_context_if_needed(*pooled_->gpu, [&](const Driver& calls) {
      const RelaxedCaptureMode relaxed;
      passed = !calls.query_event.fails_with(CUDA_ERROR_NOT_READY, pooled_->event);
    });
  }
  if (passed) give_back(std::exchange(pooled_, nullptr));
  return passed;
}

const CUipcEventHandle& StreamEvent::handle() const noexcept { return pooled_->handle; }

}  // namespace tensorlease::detail
