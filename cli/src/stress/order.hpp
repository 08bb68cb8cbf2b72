// SPDX-License-Identifier: Apache-2.0
// Checks the order in which readers see messages, for each reader alone and between readers.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <utility>
#include <vector>

namespace tensorlease::cli {

/// Checks that all readers see the same value for a key. The table keeps only recent claims, each
/// made in one atomic step, and starts as zero bytes. Only the low 32 bits of keys and values
/// count.
class ConsistencyTable {
 public:
  /// Records that `key` has `value`. Returns false if the table has another value for that key.
  [[nodiscard]] bool claim(std::uint64_t key, std::uint64_t value) noexcept {
    const std::uint64_t mine = (key + 1) << 32 | static_cast<std::uint32_t>(value);
    const std::uint64_t last = claims_[key % claims_.size()].exchange(mine);
    return last == mine || last >> 32 != mine >> 32;
  }

 private:
  std::array<std::atomic<std::uint64_t>, 4096> claims_;
};

/// Checks the order of the messages of one subscription. The ids from each sending thread must
/// rise.
class OrderChecker {
 public:
  /// All checkers that share `successors` must also agree on which message follows each message.
  OrderChecker(std::size_t senders, ConsistencyTable* successors)
      : ends_(senders), successors_(successors) {}

  /// Records a received message. Returns false if that message is out of order.
  [[nodiscard]] bool add(std::size_t sender, std::uint64_t id) {
    const std::uint64_t end = std::exchange(end_, id + 1);
    const bool agreed = successors_ == nullptr || end == 0 || successors_->claim(end - 1, id);
    return sender < ends_.size() && std::exchange(ends_[sender], id + 1) <= id && agreed;
  }

 private:
  // These two fields are one more than the last id from each sender, and from any sender.
  std::vector<std::uint64_t> ends_;
  std::uint64_t end_ = 0;
  ConsistencyTable* successors_;
};

}  // namespace tensorlease::cli
