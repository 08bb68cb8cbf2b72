// SPDX-License-Identifier: Apache-2.0
// Tensors and messages filled with a pattern that follows from a key, so that any holder can tell
// when a byte has changed.
#pragma once

#include <boost/core/noncopyable.hpp>

#include <atomic>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "tensorlease/domain.hpp"

namespace tensorlease::cli {

void fill_pattern(std::span<std::byte> bytes, std::uint64_t key) noexcept;
[[nodiscard]] bool has_pattern(std::span<const std::byte> bytes, std::uint64_t key) noexcept;

using Counter = std::atomic<std::uint64_t>;

/// While an object of this type exists, tensors with odd keys are made on a GPU, and are checked by
/// copying them back to the host.
struct GpuMode : boost::noncopyable {
  struct Counts {
    Counter checked;
    Counter abandoned;  ///< These were not checked, because a sender died before its copy was done.
  };

  static inline const GpuMode* current = nullptr;

  GpuMode(const Domain& in, Counts& totals) : domain(in), counts(totals) { current = this; }
  ~GpuMode() { current = nullptr; }

  Domain domain;
  Counts& counts;
};

/// A tensor with a pattern, which is checked just before the tensor is released. A corrupt tensor
/// is counted only once.
class CheckedTensor {
 public:
  /// Allocates a tensor and fills it.
  CheckedTensor(const Domain& domain, std::uint64_t size, std::uint64_t key, Counter& corrupt);
  /// Takes a tensor that has arrived, and checks it.
  CheckedTensor(Tensor tensor, std::uint64_t key, Counter& corrupt) noexcept;
  CheckedTensor(CheckedTensor&& other) noexcept = default;
  CheckedTensor& operator=(CheckedTensor&& other) noexcept;
  ~CheckedTensor() { check(); }

  void check() noexcept;
  [[nodiscard]] const Tensor& tensor() const noexcept { return tensor_; }
  [[nodiscard]] std::uint64_t key() const noexcept { return key_; }

 private:
  Tensor tensor_;
  std::uint64_t key_;
  Counter* corrupt_;  // It is null once the tensor has been counted.
};

using CheckedTensors = std::vector<CheckedTensor>;

/// Makes a message in which each tensor is named for its key. The payload is the id, followed by at
/// least `padding` bytes of a pattern.
Message pack(std::uint64_t id, const CheckedTensors& tensors, std::size_t padding);
/// Returns the id that `pack` was given, or nothing if the payload or the list of tensors has
/// changed.
std::optional<std::uint64_t> id_of(const Message& message);
/// Checks and returns the tensors of a message from `pack`.
CheckedTensors unpack(const Message& message, Counter& corrupt);

}  // namespace tensorlease::cli
