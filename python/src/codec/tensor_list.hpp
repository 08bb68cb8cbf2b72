// SPDX-License-Identifier: Apache-2.0
// The tensors of a message that is being encoded, and the copies that they lie in.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "tensorlease/core/layout_planner.hpp"
#include "tensorlease/domain.hpp"
#include "tensorlease/message.hpp"

namespace tensorlease::python {

class Handover;

template <typename T>
using SmallVector = boost::container::small_vector<T, 2>;

/// Collects the tensors of one message. A tensor is known by its index in the message.
class TensorList {
 public:
  static constexpr std::uint32_t none = ~0U;
  /// Copies of up to this size are packed together, into storages of up to 256 KiB.
  static constexpr std::size_t max_packed = 16 << 10;
  static constexpr std::size_t tensor_alignment = 64;

  /// Bytes that have been copied: to a storage of their own, or else into a pack. The offset in
  /// `packed` applies to either.
  struct Copy {
    Storage storage;
    detail::PackPosition packed = {none, 0};
  };

  TensorList(const Domain& domain, Handover* handover) noexcept
      : domain_(domain), handover_(handover) {}

  [[nodiscard]] const Domain& domain() const noexcept { return domain_; }
  [[nodiscard]] bool is_in_domain(const Storage& storage) const {
    return storage && Domain::of(storage) == domain_;
  }

  /// Copies `bytes`, and may give up the GIL to do so unless they are packed.
  Copy copy(std::string_view bytes, std::size_t alignment = tensor_alignment);
  /// Does as `copy`, unless the bytes lie in a private block that the message can claim.
  Copy claim_or_copy(std::string_view bytes, std::size_t alignment = tensor_alignment);
  /// Copies a view without its gaps, given the address of its element zero.
  Copy compact(const std::byte* data, const detail::Compaction& plan,
               std::size_t alignment = tensor_alignment);
  /// Returns the address of a copy, which is valid until the next call of `copy`.
  [[nodiscard]] const char* data(const Copy& copy) const;

  std::uint32_t add(Tensor tensor);
  /// Adds a tensor whose element zero is `offset` bytes into `copy`.
  std::uint32_t add_view(const Copy& copy, DType dtype, const detail::DimList& shape,
                         detail::DimList strides, std::size_t offset = 0);
  /// Returns a tensor that has the whole storage of `copy` as a row of bytes. The copies in one
  /// pack have the same row.
  std::uint32_t row_of(const Copy& copy);
  /// Gives a tensor a name. A second name adds the same tensor again.
  void name(std::uint32_t index, std::string_view name);

  /// Moves the tensors into an empty `message`. Nothing may be added to the list afterwards.
  void move_into(Message& message);

 private:
  // The tensor is null if it lies in a pack, or is an alias of an earlier entry.
  struct Entry {
    std::optional<std::string> name;
    Tensor tensor;
    std::uint32_t alias_of = none;
  };
  // An entry whose tensor can only be made once its pack has been allocated.
  // NOLINTNEXTLINE(bugprone-exception-escape): moving a DimList never allocates
  struct PackedView {
    std::uint32_t entry;
    std::uint32_t pack;
    std::size_t offset;
    DType dtype;
    detail::DimList shape;
    detail::DimList strides;
  };
  struct PackAllocator {
    Storage operator()(std::size_t size) const;
    const Domain& domain;
  };

  const Domain& domain_;
  Handover* handover_;
  SmallVector<Entry> entries_;
  detail::Packer<max_packed, 256 << 10, PackAllocator> packer_{{domain_}};
  SmallVector<PackedView> packed_views_;
  // For each pack, the entry that has the whole pack as a row of bytes, if an array needs that row.
  SmallVector<std::uint32_t> pack_rows_;
};

}  // namespace tensorlease::python
