// SPDX-License-Identifier: Apache-2.0
// Scopes and the redeeming of tickets, which carry a tensor through any transport.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "tensorlease/export.hpp"
#include "tensorlease/options.hpp"
#include "tensorlease/storage.hpp"
#include "tensorlease/tensor.hpp"

namespace tensorlease {

/// Bounds the life of tickets. When every process has dropped its handles to a scope or has died,
/// the scope's unredeemed tickets are revoked. This class is thread-safe, and a forked child
/// inherits the handle.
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

/// Turns a ticket from `Domain::ticket` back into its tensor, once. The call joins the ticket's
/// domain if this process is not a member, and never creates a domain. Throws `TicketError` if the
/// ticket is damaged, redeemed or revoked, or its domain has ended. It also throws as
/// `Domain::join` does.
[[nodiscard]] TENSORLEASE_API Tensor redeem(std::string_view ticket,
                                            Timeout timeout = default_timeout);

}  // namespace tensorlease
