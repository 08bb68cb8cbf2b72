// SPDX-License-Identifier: Apache-2.0
// The arrays of one message, and the policies by which they get into shared memory.
//
// An array is copied as soon as it is added, because Python code runs between additions and could
// free or move the elements of an earlier array. snapshots.hpp has the one exception.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "arrays/arrays.hpp"
#include "codec/payload_io.hpp"
#include "codec/pointer_map.hpp"
#include "codec/snapshots.hpp"
#include "codec/tensor_list.hpp"

namespace tensorlease::python {

/// The codec's policies for an array that is in private memory. `_serialization/pickling.py` has
/// the same numbers.
///
/// The drop-ins use the last two. There a numpy array arrives as a private copy, and an array for
/// whose class the program has registered a reducer is left to the pickler.
enum class Sharing : std::uint8_t {
  /// The array's own elements are copied, and small arrays are packed together. The sender's array
  /// is left alone.
  copy,
  /// As in torch.multiprocessing, a torch tensor's whole storage moves into shared memory and stays
  /// one storage.
  in_place,
  /// A torch tensor is copied with its strides and its aliases, and the sender's is left alone.
  snapshot,
};

/// Limits what the copy policy copies for one message, so that a value which a cache has no room
/// for is not copied in vain.
struct CopyBudget {
  /// A copy that would take more than is left here throws `OutOfMemory`, and sets `is_exceeded`.
  std::uint64_t bytes = 0;
  /// Whether arrays that are in the domain already are copied like any others.
  bool copies_shared = false;
  /// Whether copies on a GPU count too.
  bool counts_gpu = true;
  bool is_exceeded = false;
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

  /// With a `handover`, a drop-in's policy claims private blocks instead of copying them.
  ArrayTable(const Domain& domain, Sharing sharing, Handover* handover = nullptr,
             CopyBudget* budget = nullptr) noexcept
      : tensors_(domain, handover), sharing_(sharing), budget_(budget) {}

  /// Adds an array, or returns nothing if `object` must be pickled. A C++ receiver finds the array
  /// under `name`, unless it is sent as raw bytes. Only the copy policy takes names. They must be
  /// unique, and an array must have one when it is first added unless `expect_names` was called.
  std::optional<Added> add(nb::handle object, std::optional<std::string_view> name = {});
  /// Allows any array that is added after this call to be given a name later.
  void expect_names() noexcept { expects_names_ = true; }
  /// Copies `bytes` into a new tensor, and returns that tensor's index in the message.
  std::uint32_t add_bytes(std::string_view bytes);

  /// Moves the tensors into an empty `message`, and returns the manifest. Nothing may be added to
  /// the table afterwards.
  std::string_view move_into(Message& message);

  [[nodiscard]] const Domain& domain() const noexcept { return tensors_.domain(); }
  [[nodiscard]] Sharing sharing() const noexcept { return sharing_; }

 private:
  static constexpr std::uint32_t none = TensorList::none;

  // Says how an array was added. Only the copy policy uses `tensor` and `copy`.
  struct Place {
    std::uint32_t tensor = none;
    TensorList::Copy copy = {};
    bool is_bytes = false;
  };
  struct Item {
    nb::object array;
    Place place;
  };

  std::optional<Place> add_by_policy(nb::handle array, Library library, bool named);
  void spend(std::uint64_t bytes);
  bool has_own_reducer(Library library);
  std::optional<Place> add_own(nb::handle array);
  std::optional<Place> add_in_place(nb::handle tensor);
  std::optional<Place> add_in_place_on_gpu(nb::handle tensor, const Elements& elements);
  std::optional<Place> add_snapshot(nb::handle tensor);
  std::optional<Place> add_ndarray(nb::handle array);
  void add_value(const PlainArray& source);
  std::optional<Place> add_torch_view(const Elements& elements, TorchStorage storage);
  std::optional<Place> add_reference(nb::handle array, Library library, const PlainArray& source);
  Place add_copy(nb::handle array, Library library, const PlainArray& source, bool named);
  [[nodiscard]] std::optional<Place> find_copy(const Elements& elements,
                                               const detail::Compaction& plan) const;
  Place copy(nb::handle array, const Elements& elements, const detail::Compaction& plan,
             std::size_t alignment);

  TensorList tensors_;
  Sharing sharing_;
  CopyBudget* budget_;
  bool expects_names_ = false;
  // These are the answers of `has_own_reducer`, for torch and for numpy.
  std::array<std::optional<bool>, 2> has_own_reducer_;
  SmallVector<Item> items_;
  Writer manifest_;
  std::optional<Snapshots> snapshots_;
  // These map an array, and the address of its private elements, to its index in `items_`. The
  // second map keeps tied weights tied.
  PointerMap by_object_;
  PointerMap by_address_;
  // The private buffers that torch storages were moved out of. Another array of the message may
  // still view them.
  std::vector<nb::object> old_buffers_;
};

}  // namespace tensorlease::python
