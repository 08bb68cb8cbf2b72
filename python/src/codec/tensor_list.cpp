// SPDX-License-Identifier: Apache-2.0
// Copying bytes into storages and packs, and making a message's tensors over them.
#include "codec/tensor_list.hpp"

#include "codec/handover.hpp"
#include "copied_bytes.hpp"
#include "gil.hpp"

namespace tensorlease::python {

using detail::DimList;
using detail::dims;

namespace {

Tensor as_row(const Storage& storage) {
  return {storage, uint8, {static_cast<std::int64_t>(storage.size())}};
}

}  // namespace

TensorList::Copy TensorList::copy(std::string_view bytes, std::size_t alignment) {
  count_copied_bytes(bytes.size());
  if (bytes.size() <= max_packed) return {{}, packer_.add(bytes, alignment)};
  const WithoutGil unlocked(should_release_gil(bytes.size()));
  return {domain_.copy(bytes.data(), {static_cast<std::int64_t>(bytes.size())}, uint8).storage()};
}

TensorList::Copy TensorList::claim_or_copy(std::string_view bytes, std::size_t alignment) {
  Storage claimed = handover_ == nullptr ? Storage() : handover_->claim(domain_, bytes);
  if (!claimed) return copy(bytes, alignment);
  const auto offset =
      static_cast<std::uint32_t>(bytes.data() - reinterpret_cast<const char*>(claimed.data()));
  return {std::move(claimed), {none, offset}};
}

TensorList::Copy TensorList::compact(const std::byte* data, const detail::Compaction& plan,
                                     std::size_t alignment) {
  if (plan.bytes <= max_packed) {
    std::string buffer;
    return copy(plan.gather(data, buffer), alignment);
  }
  count_copied_bytes(plan.bytes);
  const WithoutGil unlocked(should_release_gil(plan.bytes));
  return {
      domain_.copy(data, dims(plan.source_shape), plan.dtype, dims(plan.source_strides)).storage()};
}

const char* TensorList::data(const Copy& copy) const {
  return copy.storage ? reinterpret_cast<const char*>(copy.storage.data()) + copy.packed.offset
                      : packer_.data(copy.packed);
}

std::uint32_t TensorList::add(Tensor tensor) {
  entries_.push_back({std::nullopt, std::move(tensor)});
  return static_cast<std::uint32_t>(entries_.size() - 1);
}

std::uint32_t TensorList::add_view(const Copy& copy, DType dtype, const DimList& shape,
                                   DimList strides, std::size_t offset) {
  offset += copy.packed.offset;
  if (copy.storage) return add({copy.storage, dtype, dims(shape), dims(strides), offset});
  const std::uint32_t entry = add({});
  packed_views_.push_back({entry, copy.packed.pack, offset, dtype, shape, std::move(strides)});
  return entry;
}

std::uint32_t TensorList::row_of(const Copy& copy) {
  if (copy.storage) return add(as_row(copy.storage));
  const std::uint32_t pack = copy.packed.pack;
  if (pack >= pack_rows_.size()) pack_rows_.resize(pack + 1, none);
  if (pack_rows_[pack] == none) pack_rows_[pack] = add({});
  return pack_rows_[pack];
}

void TensorList::name(std::uint32_t index, std::string_view name) {
  if (entries_[index].name) {
    entries_.push_back({std::string(name), {}, index});
  } else {
    entries_[index].name = name;
  }
}

Storage TensorList::PackAllocator::operator()(std::size_t size) const {
  return may_wait([&] { return domain.allocate(size); });
}

void TensorList::move_into(Message& message) {
  const std::span<const Storage> packs = packer_.finish();
  for (std::size_t pack = 0; pack < pack_rows_.size(); ++pack) {
    if (pack_rows_[pack] != none) entries_[pack_rows_[pack]].tensor = as_row(packs[pack]);
  }
  for (const auto& [entry, pack, offset, dtype, shape, strides] : packed_views_) {
    entries_[entry].tensor = {packs[pack], dtype, dims(shape), dims(strides), offset};
  }
  for (auto& [name, tensor, alias_of] : entries_) {
    if (alias_of != none) tensor = message.begin()[alias_of].tensor;
    // UTF-8 never has the byte 0xff, so a generated name differs from every key of a dict.
    message.add(name ? *std::move(name) : '\xff' + std::to_string(message.size()),
                std::move(tensor));
  }
}

}  // namespace tensorlease::python
