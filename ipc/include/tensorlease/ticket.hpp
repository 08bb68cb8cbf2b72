// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "tensorlease/export.hpp"
#include "tensorlease/options.hpp"
#include "tensorlease/storage.hpp"
#include "tensorlease/tensor.hpp"

namespace tensorlease {

/// Bounds the life of tickets: when no process has a handle to a scope any more, by dropping it or
/// by dying, its unredeemed tickets are revoked. Thread-safe; a forked child inherits it.
class TENSORLEASE_API Scope {
 public:
  [[nodiscard]] const std::string& name() const noexcept { return name_; }

 private:
  friend class Domain;
  Scope(std::string name, Storage control_storage) noexcept
      : name_(std::move(name)), control_storage_(std::move(control_storage)) {}

  std::string name_;
  Storage control_storage_;
};

/// Turns a ticket from `Domain::ticket` back into its tensor, once. It joins the ticket's domain if
/// this process is not a member, and never creates one. Throws `TicketError` if the ticket is
/// damaged, redeemed or revoked, or its domain has ended; otherwise as `Domain::join` does.
[[nodiscard]] TENSORLEASE_API Tensor redeem(std::string_view ticket,
                                            Timeout timeout = default_timeout);

}  // namespace tensorlease
