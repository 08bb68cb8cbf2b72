// SPDX-License-Identifier: Apache-2.0
// Writing and reading the numbers and strings in the payload of an encoded object. The sender and
// the receiver have the same architecture, so numbers keep the native byte order.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

#include "tensorlease/error.hpp"

namespace tensorlease::python {

[[noreturn]] inline void fail_malformed() {
  throw InvalidArgument("the message's payload starts like a Python object, but is malformed");
}

struct Writer {
  template <typename T>
  void put(T value) {
    if constexpr (sizeof value == 1) {
      bytes.push_back(static_cast<char>(value));
    } else {
      bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
    }
  }
  /// Writes a varint: each byte has seven bits of the size, and a top bit if more bytes follow.
  void put_size(std::uint64_t size) {
    for (; size > 0x7f; size >>= 7) bytes.push_back(static_cast<char>(size | 0x80));
    bytes.push_back(static_cast<char>(size));
  }
  /// Writes a varint with the sign in its lowest bit, so that a small negative number is short too.
  void put_signed(std::int64_t value) {
    put_size((static_cast<std::uint64_t>(value) << 1) ^ static_cast<std::uint64_t>(value >> 63));
  }
  void put_text(std::string_view text) {
    put_size(text.size());
    bytes.append(text);
  }

  std::string bytes;
};

/// Reads what a `Writer` wrote. Every call throws `InvalidArgument` if the bytes are malformed.
struct Reader {
  std::string_view take(std::uint64_t size) {
    if (size > rest.size()) fail_malformed();
    const std::string_view taken(rest.data(), size);
    rest.remove_prefix(size);
    return taken;
  }
  template <typename T>
  T get() {
    T value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }
  std::uint64_t get_size() {
    std::uint64_t size = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const auto byte = get<std::uint8_t>();
      size |= std::uint64_t{byte & 0x7fU} << shift;
      if (byte <= 0x7f) return size;
    }
    fail_malformed();
  }
  /// Reads a size that must be below `limit`.
  std::size_t get_index(std::size_t limit) {
    const std::uint64_t index = get_size();
    if (index >= limit) fail_malformed();
    return index;
  }
  std::int64_t get_signed() {
    const std::uint64_t size = get_size();
    return static_cast<std::int64_t>(size >> 1) ^ -static_cast<std::int64_t>(size & 1);
  }
  std::string_view get_text() { return take(get_size()); }

  std::string_view rest;
};

}  // namespace tensorlease::python
