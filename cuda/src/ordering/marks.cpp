// SPDX-License-Identifier: Apache-2.0
#include "ordering/marks.hpp"

#include <sys/mman.h>

#include <bit>
#include <cerrno>
#include <deque>
#include <mutex>

#include "tensorlease/core/machine.hpp"
#include "tensorlease/core/region.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

namespace {

// Some drivers allow about 22,000 in all.
constexpr std::size_t most_shared_events = 1000;
// Enough that a steady flow creates none after the first.
constexpr int events_at_once = 20;

}  // namespace

enum class MarkKind : std::uint8_t { counter, event, shared_event };

struct Mark::Token {
  const Gpu* gpu = nullptr;
  MarkKind kind = MarkKind::event;
  std::atomic<std::uint32_t>* counter = nullptr;
  CUdeviceptr counter_address = 0;
  std::uint32_t target = 0;
  CUevent event = nullptr;
  CUipcEventHandle handle{};
};

namespace {

using Token = Mark::Token;

// One device's tokens of one kind.
struct Shelf {
  void add(const Token& token) {
    free.reserve(std::bit_ceil(all.size() + 1));  // so that giving one back cannot fail
    free.push_back(&all.emplace_back(token));
  }

  std::mutex mutex;
  std::deque<Token> all;
  std::vector<Token*> free;
};

Shelf& shelf_of(const Gpu& gpu, MarkKind kind) {
  static auto* const shelves = new std::vector<std::array<Shelf, 3>>(gpus().size());
  return (*shelves)[gpu.ordinal][static_cast<int>(kind)];
}

void add_counters(const Gpu& gpu, Shelf& shelf) {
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
    shelf.add({&gpu, MarkKind::counter, counters + i, address + i * sizeof *counters});
  }
}

void add_event(const Gpu& gpu, MarkKind kind, Shelf& shelf) {
  Token token{&gpu, kind};
  const bool shared = kind == MarkKind::shared_event;
  driver().create_event(&token.event,
                        CU_EVENT_DISABLE_TIMING | (shared ? CU_EVENT_INTERPROCESS : 0));
  if (const CUresult result =
          shared ? driver().export_event.attempt(&token.handle, token.event) : CUDA_SUCCESS;
      result != CUDA_SUCCESS) {
    driver().destroy_event.insist(token.event);
    driver().export_event.fail(result);
  }
  shelf.add(token);
}

// NOLINTNEXTLINE(bugprone-exception-escape): the driver was loaded when the token was made
void give_back(Token* token) noexcept {
  Shelf& shelf = shelf_of(*token->gpu, token->kind);
  const std::lock_guard lock(shelf.mutex);
  shelf.free.push_back(token);
}

// Takes a token and records it with `record`, which returns the driver's result.
template <typename Record>
Token* take(const Gpu& gpu, MarkKind kind, Record record) {
  Shelf& shelf = shelf_of(gpu, kind);
  std::unique_lock lock(shelf.mutex);
  if (shelf.free.empty()) {
    if (kind == MarkKind::shared_event && shelf.all.size() == most_shared_events) return nullptr;
    if (kind == MarkKind::counter) add_counters(gpu, shelf);
    for (int i = 0; kind != MarkKind::counter && i < events_at_once; ++i)
      add_event(gpu, kind, shelf);
  }
  Token* token = shelf.free.back();
  shelf.free.pop_back();
  lock.unlock();
  try {
    record(*token);
  } catch (...) {
    give_back(token);
    throw;
  }
  return token;
}

Token* take_event(const Gpu& gpu, MarkKind kind, CUstream stream) {
  return take(gpu, kind, [stream](Token& token) { driver().record_event(token.event, stream); });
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

Mark Mark::on_stream(const Gpu& gpu, CUstream stream, bool by_counter) {
  try {
    if (by_counter) {
      return Mark(take(gpu, MarkKind::counter, [stream](Token& token) {
        driver().write_value(stream, token.counter_address, ++token.target, 0);
      }));
    }
  } catch (const Error&) {
    // An event does the same, with more calls.
  }
  return Mark(take_event(gpu, MarkKind::event, stream));
}

Mark Mark::on_context(const Gpu& gpu) {
  if (driver().record_context.attempt == nullptr) {
    driver().synchronize_context();
    return Mark(nullptr);
  }
  return Mark(take(gpu, MarkKind::event, [&gpu](Token& token) {
    driver().record_context(context_of(gpu), token.event);
  }));
}

std::optional<Mark> Mark::for_others(const Gpu& gpu, CUstream stream) {
  Token* token = take_event(gpu, MarkKind::shared_event, stream);
  return token != nullptr ? std::optional(Mark(token)) : std::nullopt;
}

Mark::~Mark() { static_cast<void>(has_passed()); }

bool Mark::has_passed() noexcept {
  if (token_ == nullptr) return true;
  bool passed = false;
  if (token_->kind == MarkKind::counter) {
    passed = token_->counter->load() == token_->target;
  } else {
    clean_up(*token_->gpu, [&](const Driver& calls) {
      passed = calls.query_event.attempt(token_->event) == CUDA_SUCCESS;
    });
  }
  if (passed) give_back(std::exchange(token_, nullptr));
  return passed;
}

const CUipcEventHandle& Mark::handle() const noexcept { return token_->handle; }

}  // namespace tensorlease::detail
