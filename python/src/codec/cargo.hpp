// SPDX-License-Identifier: Apache-2.0
// The arrays of one message, and how they get into shared memory.
//
// An array is copied as soon as it is added. Python code runs between additions, and could free or
// move the elements of an earlier array.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "arrays/arrays.hpp"
#include "arrays/numpy.hpp"
#include "codec/manifest.hpp"
#include "codec/pointer_map.hpp"
#include "codec/wire.hpp"

namespace tensorlease::python {

/// What happens to an array in private memory.
enum class Sharing : std::uint8_t {
  /// Its own elements are copied, and small ones are packed together. The sender's is left alone.
  copy,
  /// As in torch.multiprocessing: a torch tensor's whole storage moves into shared memory and stays
  /// one storage, and a numpy array is always copied.
  in_place,
};

struct Compaction;

class Cargo {
 public:
  /// From this size, a text or a part of a pickle is a tensor and not a part of the payload. The
  /// payload is built in private memory and then copied, which would double the sender's peak.
  static constexpr std::size_t long_bytes = 32 << 10;

  struct Added {
    /// The array's position in the manifest.
    std::uint32_t index;
    /// Whether a numpy array arrives as its bytes, and needs its dtype sent beside it.
    bool is_bytes;
  };

  Cargo(const Domain& domain, Sharing sharing) noexcept : domain_(domain), sharing_(sharing) {}

  /// Nothing if `object` is no plain array. A C++ receiver finds it under `name`, unless it goes as
  /// bytes. Unless `expect_names` was called, arrays with names come before all others. No name may
  /// come twice.
  std::optional<Added> add(nb::handle object, std::optional<std::string_view> name = {});
  /// Lets any array that is added from now on be given a name later.
  void expect_names() noexcept { expects_names_ = true; }
  /// Copies `bytes` into a tensor of their own, and returns its index in the message.
  std::uint32_t add_bytes(std::string_view bytes);

  /// Adds the tensors to an empty `message`. Nothing may be added to the cargo after this.
  void load(Message& message);
  [[nodiscard]] std::string_view manifest() const noexcept { return manifest_.bytes; }

  [[nodiscard]] const Domain& domain() const noexcept { return domain_; }
  [[nodiscard]] Sharing sharing() const noexcept { return sharing_; }

 private:
  static constexpr std::uint32_t none = ~0U;
  template <typename T>
  using Few = boost::container::small_vector<T, 2>;

  // Where an array's elements are: in a tensor of the message, or else at an offset in a pack.
  struct Place {
    std::uint32_t slot = none;
    std::uint32_t pack = none;
    std::uint32_t offset = 0;
  };
  struct Item {
    nb::object array;
    Place place;
    bool is_bytes;
  };
  // A tensor of the message. It is null if it waits for its pack, or is the same as an earlier one.
  struct Slot {
    std::optional<std::string> name;
    Tensor tensor;
    std::uint32_t same_as = none;
  };
  // A storage with small arrays in it. It is null while they are being gathered.
  struct Pack {
    Storage storage;
    std::uint32_t slot = none;  // of a row of all its bytes, if an array needs one
  };
  // NOLINTNEXTLINE(bugprone-exception-escape): moving a DimList never allocates
  struct PackedView {
    Place place;
    DType dtype;
    DimList shape;
    DimList strides;
  };

  [[nodiscard]] bool is_here(const Storage& storage) const {
    return storage && Domain::of(storage) == domain_;
  }
  std::uint32_t add_slot(Tensor tensor);
  void name_slot(std::uint32_t slot, std::string_view name);
  void write_record(Library library, std::uint8_t flags, std::uint32_t slot);

  std::optional<Place> add_own(nb::handle array);
  std::optional<Place> add_in_place(nb::handle array);
  Place add_elements(nb::handle array, Library library, const NdarrayElements& source, bool named);
  [[nodiscard]] std::optional<Place> find_copy(const Elements& elements,
                                               const Compaction& plan) const;
  [[nodiscard]] const char* bytes_at(Place place) const;
  Place copy(nb::handle array, const Elements& elements, const Compaction& plan,
             std::size_t alignment);
  void close_pack();

  const Domain& domain_;
  Sharing sharing_;
  bool expects_names_ = false;
  Few<Item> items_;
  Few<Slot> slots_;
  Few<Pack> packs_;
  Few<PackedView> packed_views_;
  std::string open_pack_;
  Writer manifest_;
  PointerMap by_object_;
  PointerMap by_address_;  // of private elements, so that tied weights stay tied
  // The bytes that torch storages have left. Another array of the message may still view them.
  std::vector<nb::object> vacated_;
};

}  // namespace tensorlease::python
