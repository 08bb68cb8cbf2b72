// SPDX-License-Identifier: Apache-2.0
// `BellRinger`, through which a member wakes the bells of its domain.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "tensorlease/core/fd.hpp"
#include "tensorlease/ipc/address.hpp"

namespace tensorlease::detail {

/// Sends datagrams to the bells of one domain. Finding a ringer and ringing take no lock, since the
/// caller may have the cold lock. This class is thread-safe.
class BellRinger : boost::noncopyable {
 public:
  /// `base` is where this process maps the domain's file.
  BellRinger(const std::byte* base, const Address& address, std::string_view domain_id);
  ~BellRinger();

  /// Returns the ringer of the domain that is mapped at `base`, which the caller must have open.
  [[nodiscard]] static const BellRinger* find(const std::byte* base) noexcept;
  /// Makes a bell's socket readable, if the bell exists. This call never waits.
  void ring(std::uint32_t bell) const noexcept;

 private:
  struct Listing;
  static std::atomic<Listing*>& first_listing() noexcept;

  std::string prefix_;
  Fd socket_;
  Listing* listing_ = nullptr;
};

}  // namespace tensorlease::detail
