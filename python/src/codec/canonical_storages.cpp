// SPDX-License-Identifier: Apache-2.0
// The table of canonical storages.
#include "codec/canonical_storages.hpp"

#include <boost/container_hash/hash.hpp>

#include <mutex>
#include <unordered_map>
#include <vector>

#include "arrays/capsules.hpp"
#include "codec/names.hpp"
#include "tensorlease/core/shape.hpp"

namespace tensorlease::python {

namespace {

// An address, and a number of bytes.
using Range = std::pair<std::uintptr_t, std::size_t>;

struct Names {
  nb::object data_ptr = intern_name("data_ptr");
  nb::object cdata = intern_name("_cdata");
  nb::object new_with_weak_ptr = intern_name("_new_with_weak_ptr");
  nb::object set = intern_name("set_");
  nb::object untyped_storage = intern_name("untyped_storage");
};

// No Python code runs under the table's lock, and no object ends there. So the lock is free
// whenever Python forks or stops its threads.
class StorageTable {
 public:
  // This is cheaper than `find`, but also counts a storage that has been pointed at other memory.
  [[nodiscard]] bool may_have(Range range) const {
    const nb::object reference = reference_at(range);
    return reference.is_valid() && !reference().is_none();
  }

  // Returns null if the range has no live storage.
  [[nodiscard]] nb::object find(Range range) const { return follow(reference_at(range), range); }

  // Returns the range's canonical storage, which is `storage` if the range has none.
  nb::object enter(Range range, nb::handle storage) {
    const nb::object reference = checked(PyWeakref_NewRef(storage.ptr(), nullptr));
    for (;;) {
      const nb::object old = reference_at(range);
      if (nb::object known = follow(old, range); known.is_valid()) return known;
      if (replace(range, old, reference)) break;
    }
    sweep_if_large();
    return nb::borrow(storage);
  }

 private:
  static constexpr std::size_t least_sweep_size = 256;

  static nb::object follow(nb::handle reference, Range range) {
    if (!reference.is_valid()) return {};
    nb::object storage = reference();
    if (storage.is_none()) return {};
    // Torch may have kept the Python object alive on behalf of the tensors, and must learn of this
    // reference. In old versions the object also outlives the last tensor for a moment, while the
    // thread that frees the storage waits for the GIL. This call then gives None.
    const auto& names = load_once<Names>();
    storage = storage.attr(names.new_with_weak_ptr)(nb::object(storage.attr(names.cdata)));
    if (storage.is_none()) return {};
    // The storage may have been pointed at other memory since it was entered.
    const auto address = nb::cast<std::uintptr_t>(storage.attr(names.data_ptr)());
    return address == range.first ? storage : nb::object();
  }

  [[nodiscard]] nb::object reference_at(Range range) const {
    const std::lock_guard lock(mutex_);
    const auto entry = references_.find(range);
    return entry == references_.end() ? nb::object() : entry->second;
  }

  // Returns false if the range's entry is no longer `old`, which the caller must keep alive. A null
  // reference stands for no entry.
  bool replace(Range range, nb::handle old, const nb::object& reference) {
    const std::lock_guard lock(mutex_);
    const auto entry = references_.find(range);
    if (!old.is(entry == references_.end() ? nullptr : entry->second.ptr())) return false;
    if (reference.is_valid()) {
      references_.insert_or_assign(entry, range, reference);
    } else {
      references_.erase(range);
    }
    return true;
  }

  void sweep_if_large() {
    std::vector<std::pair<Range, nb::object>> entries;
    {
      const std::lock_guard lock(mutex_);
      if (references_.size() <= sweep_size_) return;
      entries.assign(references_.begin(), references_.end());
      sweep_size_ = 2 * references_.size();
    }
    for (const auto& [range, reference] : entries) {
      if (reference().is_none()) replace(range, reference, {});
    }
    const std::lock_guard lock(mutex_);
    sweep_size_ = std::max(2 * references_.size(), least_sweep_size);
  }

  mutable std::mutex mutex_;
  std::unordered_map<Range, nb::object, boost::hash<Range>> references_;
  // The entries of dead storages are removed when the table grows beyond this size.
  std::size_t sweep_size_ = least_sweep_size;
};

// The table is never destroyed, since Python has ended by then.
StorageTable& table() {
  static auto* const only = new StorageTable;
  return *only;
}

nb::object storage_of(nb::handle tensor) {
  return tensor.attr(load_once<Names>().untyped_storage)();
}

nb::object to_tuple(Dims numbers) {
  nb::object tuple = checked(PyTuple_New(static_cast<Py_ssize_t>(numbers.size())));
  for (std::size_t index = 0; index < numbers.size(); ++index) {
    PyTuple_SetItem(tuple.ptr(), static_cast<Py_ssize_t>(index),
                    nb::int_(numbers[index]).release().ptr());
  }
  return tuple;
}

}  // namespace

void note_storage_of(nb::handle tensor, const std::byte* start, std::size_t size) {
  const Range range(reinterpret_cast<std::uintptr_t>(start), size);
  if (!table().may_have(range)) table().enter(range, storage_of(tensor));
}

nb::object make_on_canonical_storage(const Tensor& view, std::size_t offset, std::size_t size) {
  // Torch's stream must be named first, or `data` would order the default stream.
  const bool on_device = view.storage().on_device();
  if (on_device) open_on(view, stream_of(Library::torch, cuda::device_of(view)));
  const Range range(reinterpret_cast<std::uintptr_t>(view.storage().data() + offset), size);
  const std::size_t first = view.byte_offset() - offset;
  const std::size_t first_element = first * 8 / view.dtype().element_bits();
  nb::object storage = table().find(range);
  if (on_device && storage.is_valid()) {
    // The known storage keeps the memory, so this hold is spared an event on the whole context.
    const nb::object dtype = callbacks::torch_module.get().attr(to_string(view.dtype()).c_str());
    return callbacks::view_of_storage(storage, dtype, first_element, to_tuple(view.shape()),
                                      to_tuple(view.strides()));
  }
  nb::object tensor = make_torch_tensor(view);
  if (!storage.is_valid()) {
    // A new tensor's storage has exactly the bytes that the tensor spans.
    const std::int64_t span = detail::reach_of(view.shape(), view.strides(), view.dtype()).end;
    const bool is_whole = first == 0 && std::cmp_equal(span, size);
    const nb::object own = storage_of(
        is_whole ? tensor
                 : make_torch_tensor(
                       {view.storage(), uint8, {static_cast<std::int64_t>(size)}, {}, offset}));
    storage = table().enter(range, own);
    if (is_whole && storage.is(own)) return tensor;
  }
  return tensor.attr(load_once<Names>().set)(storage, first_element, to_tuple(view.shape()),
                                             to_tuple(view.strides()));
}

void bind_canonical_storages(nb::module_& module) {
  module.def("_find_canonical_storage", [](std::uintptr_t address, std::size_t size) {
    nb::object storage = table().find({address, size});
    return storage.is_valid() ? storage : nb::none();
  });
  module.def("_canonical_storage",
             [](nb::handle storage, std::uintptr_t address, std::size_t size) {
               return table().enter({address, size}, storage);
             });
}

}  // namespace tensorlease::python
