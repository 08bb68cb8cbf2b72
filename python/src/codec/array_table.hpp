// SPDX-License-Identifier: Apache-2.0
// The arrays of one message, and how they get into shared memory.
//
// An array is copied as soon as it is added, because Python code runs between additions and could
// free or move the elements of an earlier array.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "arrays/arrays.hpp"
#include "codec/manifest.hpp"
#include "codec/payload_io.hpp"
#include "codec/pointer_map.hpp"
#include "tensorlease/core/layout_planner.hpp"

namespace tensorlease::python {

/// The codec's two policies for an array that is in private memory.
enum class Sharing : std::uint8_t {
  /// The array's own elements are copied, and small arrays are packed together. The sender's array
  /// is left alone.
  copy,
  /// As in torch.multiprocessing, a torch tensor's whole storage moves into shared memory and stays
  /// one storage. A numpy array is always copied.
  in_place,
};

/// Collects the arrays of an object that is being encoded, and writes their manifest.
class ArrayTable {
 public:
  /// A string or a fragment of a pickle of at least this size goes in a tensor. The payload is
  /// built in private memory and then copied, so putting it there would double the sender's peak
  /// memory.
  static constexpr std::size_t long_bytes = 32 << 10;

  struct Added {
    /// The array's position in the manifest.
    std::uint32_t index;
    /// Whether a numpy array arrives as raw bytes, so that its dtype must be sent separately.
    bool is_bytes;
  };

  ArrayTable(const Domain& domain, Sharing sharing) noexcept : domain_(domain), sharing_(sharing) {}

  /// Adds an array, or returns nothing if `object` is not a plain array. A C++ receiver finds the
  /// array under `name`, unless it is sent as raw bytes. Names must be unique, and named arrays
  /// must be added before all others unless `expect_names` was called.
  std::optional<Added> add(nb::handle object, std::optional<std::string_view> name = {});
  /// Allows any array that is added after this call to be given a name later.
  void expect_names() noexcept { expects_names_ = true; }
  /// Copies `bytes` into a new tensor, and returns that tensor's index in the message.
  std::uint32_t add_bytes(std::string_view bytes);

  /// Moves the tensors into an empty `message`. Nothing may be added to the table afterwards.
  void move_into(Message& message);
  [[nodiscard]] std::string_view manifest() const noexcept { return manifest_.bytes; }

  [[nodiscard]] const Domain& domain() const noexcept { return domain_; }
  [[nodiscard]] Sharing sharing() const noexcept { return sharing_; }

 private:
  static constexpr std::uint32_t none = ~0U;
  template <typename T>
  using SmallVector = boost::container::small_vector<T, 2>;

  // Where an array's elements are: in an entry of the message, in a pack, or both.
  struct Place {
    std::uint32_t entry = none;
    detail::PackPosition packed = {none, 0};
  };
  struct Item {
    nb::object array;
    Place place;
    bool is_bytes;
  };
  // A tensor of the message. The tensor is null if it lies in a pack, or is an alias of an earlier
  // entry.
  struct Entry {
    std::optional<std::string> name;
    Tensor tensor;
    std::uint32_t alias_of = none;
  };
  // An entry whose tensor can only be made once its pack has been allocated.
  // NOLINTNEXTLINE(bugprone-exception-escape): moving a DimList never allocates
  struct PackedView {
    Place place;
    DType dtype;
    DimList shape;
    DimList strides;
  };
  struct PackAllocator {
    Storage operator()(std::size_t size) const;
    const Domain& domain;
  };

  [[nodiscard]] bool is_in_domain(const Storage& storage) const {
    return storage && Domain::of(storage) == domain_;
  }
  std::uint32_t add_entry(Tensor tensor);
  void name_entry(std::uint32_t entry, std::string_view name);
  void write_record(Library library, std::uint8_t flags, std::uint32_t entry);

  std::optional<Place> add_own(nb::handle array);
  std::optional<Place> add_in_place(nb::handle array);
  Place add_elements(nb::handle array, Library library, const PlainArray& source, bool named);
  [[nodiscard]] std::optional<Place> find_copy(const Elements& elements,
                                               const detail::Compaction& plan) const;
  Place copy(nb::handle array, const Elements& elements, const detail::Compaction& plan,
             std::size_t alignment);

  const Domain& domain_;
  Sharing sharing_;
  bool expects_names_ = false;
  SmallVector<Item> items_;
  SmallVector<Entry> entries_;
  // Arrays of up to 16 KiB are packed into storages of up to 256 KiB.
  detail::Packer<16 << 10, 256 << 10, PackAllocator> packer_{{domain_}};
  SmallVector<PackedView> packed_views_;
  // For each pack, the entry that has the whole pack as a row of bytes, if an array needs that row.
  SmallVector<std::uint32_t> pack_entries_;
  Writer manifest_;
  // These map an array, and the address of its private elements, to its index in `items_`. The
  // second map keeps tied weights tied.
  PointerMap by_object_;
  PointerMap by_address_;
  // The private buffers that torch storages were moved out of. Another array of the message may
  // still view them.
  std::vector<nb::object> old_buffers_;
};

}  // namespace tensorlease::python
