// SPDX-License-Identifier: Apache-2.0
// Copies of private torch tensors that keep their strides, and still alias where they overlap.
#pragma once

#include <vector>

#include "arrays/arrays.hpp"
#include "codec/payload_io.hpp"
#include "codec/pointer_map.hpp"
#include "codec/tensor_list.hpp"

namespace tensorlease::python {

/// Takes the snapshots of one message.
///
/// A tensor that spans its whole storage is copied at once. Any other is copied by `finish`, when
/// all views of its storage are known. The storage is then copied whole if it is small or mostly
/// viewed, so that its views keep their offsets too. Otherwise only the viewed runs are copied, and
/// a wide view that is mostly gaps, such as a column of a large table, is compacted.
class Snapshots {
 public:
  Snapshots(TensorList& tensors, Writer& manifest) noexcept
      : tensors_(tensors), manifest_(manifest) {}

  /// Adds a plain host tensor that has elements.
  void add(nb::handle tensor, const Elements& elements, TorchStorage storage);
  /// Copies the remaining tensors, and inserts their records in the manifest.
  void finish();

 private:
  struct WholeCopy {
    nb::object tensor;
    TensorList::Copy copy;
    std::int64_t size;
  };
  // Python code runs before `finish`, and may move a storage's bytes. So a view keeps its offset
  // and its storage's object, and not its address.
  // NOLINTNEXTLINE(bugprone-exception-escape): moving a DimList never allocates
  struct View {
    nb::object storage;
    std::int64_t offset;
    Elements elements;
    std::size_t manifest_offset;
    Writer record = {};
  };

  void copy_views(std::span<View* const> views);
  [[nodiscard]] const WholeCopy* find_whole_copy(nb::handle storage, std::string_view bytes) const;
  void write_record(View& view, const TensorList::Copy& copy, std::int64_t begin, std::int64_t end);

  TensorList& tensors_;
  Writer& manifest_;
  std::vector<WholeCopy> whole_copies_;
  // This maps the address of a storage to its index in `whole_copies_`.
  PointerMap by_address_;
  std::vector<View> views_;
};

}  // namespace tensorlease::python
