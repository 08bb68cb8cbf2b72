// SPDX-License-Identifier: Apache-2.0
// The layout planner, which decides how a set of views is laid out when it is copied.
//
// `Compaction` closes the gaps in one view, `plan_layout` decides which views share a run of bytes,
// and `Packer` puts small runs together in one storage. Python's codec, the relay and the snapshots
// of a model's weights all use them, each with its own documented limits.
#pragma once

#include <boost/container/small_vector.hpp>

#include <cstring>
#include <string>
#include <string_view>

#include "tensorlease/tensor.hpp"

namespace tensorlease::detail {

using DimList = boost::container::small_vector<std::int64_t, 6>;

inline Dims dims(const DimList& list) noexcept { return {list.data(), list.size()}; }

/// Returns the indices of the dimensions, from the longest stride to the shortest.
TENSORLEASE_API DimList memory_order(Dims strides);

/// The plan for copying a view without its gaps. The copy keeps the order of the dimensions in
/// memory, and stores a broadcast dimension once.
struct TENSORLEASE_API Compaction {
  /// Throws `InvalidArgument` if the size of the copy overflows.
  Compaction(DType element_type, Dims shape, Dims view_strides);

  /// Returns the bytes of the copy, given the host address of the view's element zero. They are the
  /// view's own bytes if it is dense. Otherwise they are written to `buffer`.
  std::string_view gather(const std::byte* data, std::string& buffer) const;

  DType dtype;
  /// These are the strides of the copy, which has the shape of the view.
  DimList strides;
  /// Reading the view with this shape and these strides, in row-major order, gives the copy.
  DimList source_shape;
  DimList source_strides;
  /// This is the size of the copy.
  std::size_t bytes = 0;
  /// This says whether the view already has the layout of the copy.
  bool is_dense = true;
};

/// A view to be copied. It must lie within its storage, and borrows its shape and strides.
struct SourceView {
  /// This may be any number that is the same for all views of one storage.
  std::uint64_t storage;
  std::int64_t byte_offset;
  DType dtype;
  Dims shape;
  Dims strides;
};

/// Says which views still alias each other after the copy.
enum class Aliasing : std::uint8_t {
  /// Views that overlap or touch share a run. A view that is more than half gaps is compacted,
  /// unless it lies within the run of other views. It then aliases only identical views.
  touching_views,
  /// All views of a storage share a run. A view is compacted only if it is its storage's only view,
  /// and spans more bytes than a contiguous tensor of its shape.
  whole_storage,
};

/// The rules by which `plan_layout` forms runs.
struct LayoutOptions {
  Aliasing aliasing;
  /// A run begins at a multiple of this power of two, and of the alignment of its views' elements.
  std::int64_t alignment = 1;
  /// A view that spans no more than this many bytes keeps its gaps.
  std::int64_t small_span = 0;
};

/// A range of one storage's bytes that is copied as a unit.
struct Run {
  std::uint64_t storage;
  std::int64_t begin;
  std::int64_t end;
  /// This is the index of a view that reaches to the end of the run.
  std::size_t view;
  /// If this is set, the caller must copy that view's `Compaction` instead of the whole range.
  bool is_compacted = false;
};

/// The runs to copy, and the run that each view lies in.
struct CopyPlan {
  static constexpr std::size_t no_run = ~std::size_t{0};

  std::vector<Run> runs;
  /// For each view, this has the index of its run. A view without elements has `no_run`.
  std::vector<std::size_t> run_of_view;
};

/// Decides which bytes have to be copied for `views`. It reads none of their elements.
TENSORLEASE_API CopyPlan plan_layout(std::span<const SourceView> views, LayoutOptions options);

/// Says where a `Packer` has put an item.
struct PackPosition {
  std::uint32_t pack = 0;
  std::uint32_t offset = 0;
};

/// Copies small items into shared storages, called packs, so that many items need one allocation
/// and one hold. `Allocate` is a function from a size to a `Storage`.
///
/// Whoever keeps one item keeps its whole pack, so the size of a pack is limited. Both limits must
/// be multiples of every alignment that is asked for.
template <std::size_t MaxItem, std::size_t MaxPack, typename Allocate>
class Packer {
 public:
  static constexpr std::size_t max_item = MaxItem;

  explicit Packer(Allocate allocate) noexcept : allocate_(allocate) {}

  /// Copies an item of at most `max_item` bytes. It is copied before anything is allocated, because
  /// an allocation can wait, and the caller's memory may be freed meanwhile.
  PackPosition add(std::string_view item, std::size_t alignment) {
    if (!has_open_pack()) packs_.emplace_back();
    PackPosition position{static_cast<std::uint32_t>(packs_.size() - 1), 0};
    if (item.empty()) return position;
    // Growing a large buffer step by step would copy its items again.
    if (open_pack_.size() > MaxItem) open_pack_.reserve(MaxPack);
    open_pack_.resize((open_pack_.size() + alignment - 1) / alignment * alignment);
    position.offset = static_cast<std::uint32_t>(open_pack_.size());
    open_pack_.append(item);
    if (open_pack_.size() > MaxPack - MaxItem) close_pack();
    return position;
  }

  /// Returns the address of an item's copy, which is valid until the next `add` or `finish`.
  [[nodiscard]] const char* data(PackPosition position) const {
    const Storage& pack = packs_[position.pack];
    return (pack ? reinterpret_cast<const char*>(pack.data()) : open_pack_.data()) +
           position.offset;
  }

  /// Moves the last pack into shared memory, and returns all packs.
  std::span<const Storage> finish() {
    if (has_open_pack()) close_pack();
    return {packs_.data(), packs_.size()};
  }

 private:
  [[nodiscard]] bool has_open_pack() const noexcept { return !packs_.empty() && !packs_.back(); }

  void close_pack() {
    // A pack of empty items gets one byte, so that its items have a shared address.
    if (open_pack_.empty()) open_pack_.push_back('\0');
    packs_.back() = allocate_(open_pack_.size());
    std::memcpy(packs_.back().data(), open_pack_.data(), open_pack_.size());
    open_pack_.clear();
  }

  Allocate allocate_;
  // The last storage is null while its items are gathered in `open_pack_`.
  boost::container::small_vector<Storage, 2> packs_;
  std::string open_pack_;
};

}  // namespace tensorlease::detail
