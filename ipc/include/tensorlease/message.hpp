// SPDX-License-Identifier: Apache-2.0
// `Message`, the unit that every channel carries.
#pragma once

#include <cstddef>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "tensorlease/export.hpp"
#include "tensorlease/storage.hpp"
#include "tensorlease/tensor.hpp"

namespace tensorlease {

namespace detail {
struct MessageAccess;
}

/// Named tensors, in the order in which they were added, and a payload of bytes. This is a value
/// type: threads may share a message only to read it.
class TENSORLEASE_API Message {
 public:
  struct Entry {
    std::string name;
    Tensor tensor;
  };

  Message() noexcept = default;
  /// Throws as `add` does.
  Message(std::initializer_list<Entry> entries, std::string payload = {});

  /// Adds a tensor, or throws `InvalidArgument` for a null tensor. A name may be any bytes, but a
  /// send refuses a message in which two names are the same.
  void add(std::string name, Tensor tensor);
  void set_payload(std::string payload);

  /// Returns the tensor of that name, or throws an `InvalidArgument` that lists the message's
  /// names.
  [[nodiscard]] const Tensor& at(std::string_view name) const;
  /// Returns the tensor of that name, or null if there is none.
  [[nodiscard]] const Tensor* find(std::string_view name) const noexcept;
  /// Returns the payload, which is valid until the message is changed, moved or destroyed.
  [[nodiscard]] std::string_view payload() const;

  [[nodiscard]] std::size_t size() const noexcept { return entries_.size(); }
  [[nodiscard]] auto begin() const noexcept { return entries_.begin(); }
  [[nodiscard]] auto end() const noexcept { return entries_.end(); }

 private:
  friend struct detail::MessageAccess;

  std::vector<Entry> entries_;
  std::string payload_;
  // A large payload is not copied on arrival. It is the end of this storage, from
  // `payload_offset_`.
  Storage payload_storage_;
  std::size_t payload_offset_ = 0;
};

}  // namespace tensorlease
