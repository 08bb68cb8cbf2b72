// SPDX-License-Identifier: Apache-2.0
// `HoldWord`, the 64 bits that identify the holder of a storage.
#pragma once

#include <cstdint>

namespace tensorlease::detail {

/// Identifies who holds a storage: `| kind: 3 bits | id: 14 bits | serial: 47 bits |`
///
/// A member's word has the member's id and epoch, and goes stale when the epoch changes. Every
/// other word has the id of a named object and a serial number drawn from that object, and goes
/// stale when the object's floor passes the serial. Epochs and floors only rise, so a stale word
/// stays stale.
class HoldWord {
 public:
  enum class Kind : std::uint8_t { none, member, message, ticket, object };
  static constexpr int id_bits = 14;
  static constexpr int serial_bits = 47;

  constexpr HoldWord() noexcept = default;
  constexpr explicit HoldWord(std::uint64_t bits) noexcept : bits_(bits) {}
  constexpr HoldWord(Kind kind, std::uint32_t id, std::uint64_t serial) noexcept
      : bits_((((static_cast<std::uint64_t>(kind) << id_bits) | id) << serial_bits) | serial) {}

  [[nodiscard]] constexpr Kind kind() const noexcept {
    return static_cast<Kind>(bits_ >> (id_bits + serial_bits));
  }
  [[nodiscard]] constexpr std::uint32_t id() const noexcept {
    return static_cast<std::uint32_t>(bits_ >> serial_bits) & ((1U << id_bits) - 1);
  }
  [[nodiscard]] constexpr std::uint64_t serial() const noexcept {
    return bits_ & ((std::uint64_t{1} << serial_bits) - 1);
  }
  /// Returns a word of another kind with the same id and serial.
  [[nodiscard]] constexpr HoldWord as(Kind other) const noexcept { return {other, id(), serial()}; }
  [[nodiscard]] constexpr std::uint64_t bits() const noexcept { return bits_; }

  constexpr explicit operator bool() const noexcept { return bits_ != 0; }
  friend constexpr bool operator==(HoldWord, HoldWord) noexcept = default;

 private:
  std::uint64_t bits_ = 0;
};

}  // namespace tensorlease::detail
