// SPDX-License-Identifier: Apache-2.0
// Points in this process's queued work, that can be polled. They come from pools that last as long
// as the process: using an interprocess event after its original was destroyed is undefined.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <utility>

#include "driver/driver.hpp"

namespace tensorlease::detail {

/// Whether TENSORLEASE_CUDA_FENCE lets streams write and wait for counters in host memory. Throws
/// `InvalidArgument` for a bad value.
bool counters_are_allowed();

/// Make one with the device's context current.
class Mark {
 public:
  /// Polling it makes no driver call if `by_counter`, and the device can write counters.
  static Mark on_stream(const Gpu& gpu, CUstream stream, bool by_counter);
  /// Covers every stream. On a driver older than 12.5, this waits for them.
  static Mark on_context(const Gpu& gpu);
  /// An interprocess event; nothing if too many are pending.
  static std::optional<Mark> for_others(const Gpu& gpu, CUstream stream);

  Mark(Mark&& other) noexcept : token_(std::exchange(other.token_, nullptr)) {}
  Mark& operator=(Mark other) noexcept {
    std::swap(token_, other.token_);
    return *this;
  }
  /// What has not passed is never used again.
  ~Mark();

  /// False for ever after a fatal error.
  [[nodiscard]] bool has_passed() noexcept;
  /// Of one made by `for_others`, until it has passed.
  [[nodiscard]] const CUipcEventHandle& handle() const noexcept;

  struct Token;

 private:
  explicit Mark(Token* token) noexcept : token_(token) {}

  Token* token_;
};

}  // namespace tensorlease::detail
