// SPDX-License-Identifier: Apache-2.0
// Claiming private blocks for a message, and replacing those that their sender has kept.
#include "codec/handover.hpp"

#include <map>

#include "codec/tensor_list.hpp"
#include "copied_bytes.hpp"
#include "gil.hpp"

namespace tensorlease::python {

using detail::PrivateBlock;

Storage Handover::claim(const Domain& domain, std::string_view bytes) {
  if (bytes.size() < PrivateBlock::min_size) return {};
  large_bytes_ += bytes.size();
  const std::shared_ptr<PrivateBlock> block = PrivateBlock::find(bytes.data());
  if (!block) {
    has_missed_ = true;
    return {};
  }
  const Storage& storage = block->storage();
  const auto offset =
      static_cast<std::size_t>(reinterpret_cast<const std::byte*>(bytes.data()) - block->data());
  // A small part of a block would keep the whole block from being recycled.
  if (2 * bytes.size() < storage.size() || bytes.size() > storage.size() - offset ||
      !std::in_range<std::uint32_t>(offset) || offset % TensorList::tensor_alignment != 0 ||
      !block->is_sendable() || Domain::of(storage) != domain ||
      std::ranges::find(blocks_, block) != blocks_.end()) {
    return {};
  }
  blocks_.push_back(block);
  has_claims_ = true;
  return storage;
}

void Handover::finish(const Domain& domain, Message& message) {
  const auto blocks = std::exchange(blocks_, {});
  std::map<const std::byte*, Storage> copies;
  for (const auto& block : blocks) {
    if (block->is_abandoned()) continue;
    const std::size_t size = block->storage().size();
    const WithoutGil unlocked(should_release_gil(size));
    copies[block->data()] =
        domain.copy(block->data(), {static_cast<std::int64_t>(size)}, uint8).storage();
    count_copied_bytes(size);
  }
  if (copies.empty()) return;

  Message replaced;
  for (const auto& [name, tensor] : message) {
    const Storage& storage = tensor.storage();
    const auto copy = storage.on_device() ? copies.end() : copies.find(storage.data());
    replaced.add(name, copy == copies.end() ? tensor
                                            : Tensor(copy->second, tensor.dtype(), tensor.shape(),
                                                     tensor.strides(), tensor.byte_offset()));
  }
  replaced.set_payload(std::string(message.payload()));
  message = std::move(replaced);
}

}  // namespace tensorlease::python
