// SPDX-License-Identifier: Apache-2.0
// Encodes and decodes the names, dtypes, shapes and strides of a message's tensors.
#include "message/metadata.hpp"

#include <limits>

#include "tensorlease/core/shape.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

namespace {

DType dtype_in(const proto::TensorMeta& meta) noexcept {
  return {static_cast<DType::Code>(meta.dtype() & 0xff),
          static_cast<std::uint8_t>(meta.dtype() >> 8),
          static_cast<std::uint16_t>((meta.dtype() >> 16) + 1)};
}

Dims as_dims(const google::protobuf::RepeatedField<std::int64_t>& field) noexcept {
  return field.empty() ? Dims() : Dims(field.data(), static_cast<std::size_t>(field.size()));
}

// Returns no strides if they are exactly row-major. This test is stricter than `is_contiguous`, so
// that even the strides that no element depends on arrive unchanged.
Dims strides_to_send(const Tensor& tensor) noexcept {
  const Dims shape = tensor.shape();
  std::int64_t stride = 1;
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    if (tensor.strides()[dim] != stride) return tensor.strides();
    stride *= std::max<std::int64_t>(shape[dim], 1);
  }
  return {};
}

bool describes(const proto::TensorMeta& meta, const Message::Entry& entry,
               std::uint32_t storage) noexcept {
  const Tensor& tensor = entry.tensor;
  return meta.storage() == storage && dtype_in(meta) == tensor.dtype() &&
         meta.byte_offset() == tensor.byte_offset() && as_dims(meta.shape()) == tensor.shape() &&
         as_dims(meta.strides()) == strides_to_send(tensor) && meta.name() == entry.name;
}

// Converts to the entry that `meta` describes, so that a vector can build the entry in place.
struct DescribedEntry {
  // NOLINTNEXTLINE(google-explicit-constructor): converting is this type's purpose
  operator Message::Entry() const { return {meta.name(), decode_view(meta, std::move(storage))}; }

  const proto::TensorMeta& meta;
  Storage& storage;
};

[[noreturn, gnu::noinline]] void throw_no_such_storage(const proto::TensorMeta& meta,
                                                       std::size_t count) {
  throw InvalidArgument(cat("tensor ", quote(meta.name()), " views storage ", meta.storage(),
                            " of a message that has ", count));
}

}  // namespace

void encode_view(const Tensor& tensor, proto::TensorMeta& meta) {
  const DType dtype = tensor.dtype();
  meta.set_dtype(static_cast<std::uint32_t>(dtype.code) | (std::uint32_t{dtype.bits} << 8) |
                 ((dtype.lanes - 1U) << 16));
  meta.set_byte_offset(tensor.byte_offset());
  for (const std::int64_t size : tensor.shape()) meta.add_shape(size);
  for (const std::int64_t stride : strides_to_send(tensor)) meta.add_strides(stride);
}

void check_view(const proto::TensorMeta& meta, std::size_t size) {
  check_view(size, dtype_in(meta), as_dims(meta.shape()), as_dims(meta.strides()),
             meta.byte_offset());
}

Tensor decode_view(const proto::TensorMeta& meta, Storage storage) {
  return {std::move(storage), dtype_in(meta), as_dims(meta.shape()), as_dims(meta.strides()),
          meta.byte_offset()};
}

std::string_view MetadataEncoder::encode(const Message& message,
                                         std::span<const std::uint32_t> storages) {
  const std::span entries(message.begin(), message.size());
  bool same = !bytes_.empty() && entries.size() == static_cast<std::size_t>(meta_.tensors_size());
  for (std::size_t i = 0; same && i < entries.size(); ++i) {
    same = describes(meta_.tensors(static_cast<int>(i)), entries[i], storages[i]);
  }
  if (!same) encode_anew(entries, storages);
  return bytes_;
}

void MetadataEncoder::encode_anew(std::span<const Message::Entry> entries,
                                  std::span<const std::uint32_t> storages) {
  bytes_.clear();
  meta_.Clear();
  for (std::size_t i = 0; i < entries.size(); ++i) {
    proto::TensorMeta& meta = *meta_.add_tensors();
    meta.set_storage(storages[i]);
    meta.mutable_name()->assign(entries[i].name);
    encode_view(entries[i].tensor, meta);
  }
  const std::size_t size = meta_.ByteSizeLong();
  if (size > std::numeric_limits<int>::max()) {
    throw LimitError(cat("the message's names and shapes take ", format_bytes(size),
                         ", but the limit is 2 GiB"));
  }
  bytes_.resize(size);
  static_cast<void>(
      meta_.SerializeWithCachedSizesToArray(reinterpret_cast<std::uint8_t*>(bytes_.data())));
}

void MetadataDecoder::parse(std::string_view bytes) {
  bytes_.clear();
  if (!meta_.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    throw InvalidArgument(cat("a message's ", bytes.size(), " bytes of metadata are malformed"));
  }
  bytes_ = bytes;
}

void MetadataDecoder::decode(std::string_view bytes, std::span<Storage> storages,
                             Message& message) {
  if (bytes.empty()) return;
  if (bytes != bytes_) parse(bytes);
  std::vector<Message::Entry>& entries = MessageAccess::entries(message);
  const auto count = static_cast<std::size_t>(meta_.tensors_size());
  entries.reserve(count);
  for (const proto::TensorMeta& tensor : meta_.tensors()) {
    if (tensor.storage() >= storages.size()) throw_no_such_storage(tensor, storages.size());
    // If there are as many tensors as storages, each tensor has its own, and the handle can be
    // moved.
    Storage& shared = storages[tensor.storage()];
    Storage own = count == storages.size() ? std::move(shared) : Storage(shared);
    entries.emplace_back(DescribedEntry{tensor, own});
  }
}

}  // namespace tensorlease::detail
