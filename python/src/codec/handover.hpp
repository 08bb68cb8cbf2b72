// SPDX-License-Identifier: Apache-2.0
// `Handover`, by which a message takes the private blocks of its arrays instead of copying them.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "tensorlease/ipc/private_block.hpp"
#include "tensorlease/message.hpp"

namespace tensorlease::python {

/// The private blocks to which one encoded message refers.
///
/// The message may have a block only if the sender keeps no array in it. That shows once the sender
/// has dropped the encoded object: the array's library then frees the block, or does not. So the
/// sender encodes, drops the object, calls `finish`, and only then sends the message.
class Handover {
 public:
  /// Returns the storage that has `bytes`, or a null handle if the caller must copy them. Each
  /// block is claimed only once, since two arrays that are copied separately must not alias.
  Storage claim(const Domain& domain, std::string_view bytes);
  /// Gives `message` a copy of each block that the sender still has.
  void finish(const Domain& domain, Message& message);

  /// Returns whether `claim` has found a block, also after `finish`.
  [[nodiscard]] bool has_claims() const noexcept { return has_claims_; }
  /// Returns whether bytes that were large enough for a block did not lie in one.
  [[nodiscard]] bool has_missed() const noexcept { return has_missed_; }
  /// Returns the size of all the bytes that were large enough for a block.
  [[nodiscard]] std::size_t large_bytes() const noexcept { return large_bytes_; }

 private:
  std::vector<std::shared_ptr<detail::PrivateBlock>> blocks_;
  std::size_t large_bytes_ = 0;
  bool has_claims_ = false;
  bool has_missed_ = false;
};

}  // namespace tensorlease::python
