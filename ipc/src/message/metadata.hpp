// SPDX-License-Identifier: Apache-2.0
// Converts between tensors and their protobuf descriptions.
#pragma once

#include <span>
#include <string_view>

#include "metadata.pb.h"
#include "tensorlease/message.hpp"

namespace tensorlease::detail {

struct MessageAccess {
  static std::vector<Message::Entry>& entries(Message& message) noexcept {
    return message.entries_;
  }
  static void set_payload(Message& message, Storage storage, std::size_t offset) noexcept {
    message.payload_storage_ = std::move(storage);
    message.payload_offset_ = offset;
  }
};

/// Fills in all but the name and the storage of a cleared `meta`.
void encode_view(const Tensor& tensor, proto::TensorMeta& meta);
/// These two functions throw `InvalidArgument` unless `meta` describes a view within the storage.
void check_view(const proto::TensorMeta& meta, std::size_t size);
Tensor decode_view(const proto::TensorMeta& meta, Storage storage);

// The messages of a stream mostly have the same names and shapes. So the encoder and the decoder
// each keep their protobuf object, and change it only when a message differs from the last message.
// Neither class is thread-safe.

class MetadataEncoder {
 public:
  /// Describes a message's tensors, of which tensor `i` views storage number `storages[i]`. The
  /// result is valid until the next call. Throws `LimitError` if the description is too large.
  std::string_view encode(const Message& message, std::span<const std::uint32_t> storages);

 private:
  [[gnu::noinline]] void encode_anew(std::span<const Message::Entry> entries,
                                     std::span<const std::uint32_t> storages);

  proto::MessageMeta meta_;
  std::string bytes_;  // These bytes are the encoding of `meta_`, or are empty.
};

class MetadataDecoder {
 public:
  /// Adds the tensors that `bytes` describes to an empty message. The handles in `storages` may be
  /// moved from. Throws `InvalidArgument` for a bad description.
  void decode(std::string_view bytes, std::span<Storage> storages, Message& message);

 private:
  [[gnu::noinline]] void parse(std::string_view bytes);

  proto::MessageMeta meta_;
  std::string bytes_;  // `meta_` was parsed from these bytes, unless they are empty.
};

}  // namespace tensorlease::detail
