// SPDX-License-Identifier: Apache-2.0
// These helpers serve tests of the public API. They are inline, as the harness does not link the
// library.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <cstring>
#include <ostream>
#include <stdexcept>
#include <string>
#include <vector>

#include "support/checks.hpp"
#include "support/child.hpp"
#include "tensorlease/tensorlease.hpp"

namespace tensorlease {

inline void PrintTo(DType dtype, std::ostream* out) { *out << to_string(dtype); }
inline bool operator==(Usage a, Usage b) { return a.storages == b.storages && a.bytes == b.bytes; }
inline void PrintTo(Usage usage, std::ostream* out) {
  *out << usage.storages << " storages, " << usage.bytes << " bytes";
}

namespace test {

/// Committed memory moves in steps of this size.
inline constexpr std::size_t chunk = 2 * mib;
inline constexpr std::size_t small_capacity = 16 * mib;
/// Only one storage of this size fits in `small_capacity`, so allocating a second storage shows
/// that the first is free.
inline constexpr std::size_t most = 10 * mib;

/// A fixture with a new domain.
template <std::size_t Capacity>
struct WithCapacity : ::testing::Test {
  Domain domain = Domain::open(unique_name(), {.capacity = Capacity});
};
using InDomain = WithCapacity<512 * mib>;
using InSmallDomain = WithCapacity<small_capacity>;

/// Returns a tensor of `size` bytes that all equal `value`.
inline Tensor filled(const Domain& domain, std::size_t size, std::uint8_t value) {
  Tensor tensor = domain.empty({static_cast<std::int64_t>(size)}, uint8);
  std::memset(tensor.data(), value, size);
  return tensor;
}

/// Returns whether a contiguous tensor has bytes, and they all equal `value`.
inline bool is_filled(const Tensor& tensor, std::uint8_t value) {
  const auto* bytes = static_cast<const std::uint8_t*>(tensor.data());
  return tensor.nbytes() > 0 && bytes[0] == value &&
         std::memcmp(bytes, bytes + 1, tensor.nbytes() - 1) == 0;
}

/// Returns whether `size` bytes can be allocated now.
inline bool fits(const Domain& domain, std::size_t size) {
  return !throws<OutOfMemory>([&] { static_cast<void>(domain.allocate(size)); });
}

/// Overwrites all the memory that a small domain considers free, in storages of `size` bytes and
/// then in smaller storages, and gives that memory back to the machine.
inline void scribble(const Domain& domain, std::size_t size = most) {
  std::vector<Tensor> taken;
  for (; size >= 4 * kib; size /= 2) {
    EXPECT_TRUE(throws<OutOfMemory>([&] {
      while (taken.size() <= small_capacity / (4 * kib))
        taken.push_back(filled(domain, size, 0xEE));
    }));
  }
  taken.clear();
  domain.trim();
}

/// Returns a message whose tensor "n" and whose payload both say `number`.
inline Message numbered(const Domain& domain, std::int64_t number) {
  return {{{"n", domain.copy(&number, {}, int64)}}, std::to_string(number)};
}

inline std::int64_t number_of(const Message& message) {
  const std::int64_t number = *message.at("n").data<std::int64_t>();
  EXPECT_EQ(message.payload(), std::to_string(number));
  return number;
}

/// Returns the next message of a queue or a subscription. Throws if none comes.
template <typename Source>
Message next(const Source& source) {
  auto message = source.receive(wait_limit);
  if (!message) throw std::runtime_error("no message came");
  return std::move(*message);
}

/// Sends on a queue or a topic, and throws if there is no room.
template <typename Sink>
void put(const Sink& sink, const Message& message) {
  if (!sink.send(message, wait_limit)) throw std::runtime_error("no room on " + sink.name());
}

/// Starts an unrelated process that holds a `most`-byte tensor of sevens, and is its only holder.
/// Each post makes it check the tensor and answer.
inline Child start_holder(const Domain& domain) {
  const auto hold = [](Parent& parent) {
    const Tensor tensor = redeem(parent.arg(0));
    while (parent.ask() != "leave") EXPECT_TRUE(is_filled(tensor, 7));
  };
  auto holder = Child::exec(hold, {domain.ticket(filled(domain, most, 7))});
  holder.await();
  return holder;
}

}  // namespace test
}  // namespace tensorlease
