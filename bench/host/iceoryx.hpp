// SPDX-License-Identifier: Apache-2.0
// This file declares the iceoryx peer, with which the hand-off is compared.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "host/link.hpp"
#include "support/process.hpp"

namespace bench {

/// Runs a private iox-roudi daemon, with one pool of `bytes`-sized chunks. A machine can have only
/// one such daemon, so the constructor throws if another is running.
class Iceoryx {
 public:
  explicit Iceoryx(std::int64_t bytes);
  Iceoryx(const Iceoryx&) = delete;
  Iceoryx& operator=(const Iceoryx&) = delete;
  ~Iceoryx();

  /// Returns one end of a link that polls. Each of two workers calls this function once, and it
  /// returns when both have called it.
  [[nodiscard]] std::unique_ptr<Link> link(End end) const;

 private:
  [[nodiscard]] std::string runtime_name(End end) const { return name_ + "-" + outgoing(end); }

  std::int64_t bytes_;
  std::string name_ = unique_name();
  std::optional<Child> daemon_;
};

}  // namespace bench
