// SPDX-License-Identifier: Apache-2.0
// Adding arrays to a message, by sharing, copying or packing them.
#include "codec/array_table.hpp"

#include "arrays/copy.hpp"
#include "arrays/numpy.hpp"
#include "codec/canonical_storages.hpp"
#include "codec/manifest.hpp"
#include "cuda/torch_cuda.hpp"
#include "gil.hpp"
#include "tensorlease/cuda/internal_calls.hpp"

namespace tensorlease::python {

using detail::Compaction;

namespace {

// After this many arrays, a small numpy array without a name is described in the manifest instead
// of being a tensor. On both sides, a tensor takes several times the memory of such an array.
constexpr std::size_t many_arrays = 64;
// JAX views an array only if it is aligned as a tensor is. That would double the size of an array
// of up to `tiny_bytes`, so after this many arrays such an array has only numpy's alignment.
constexpr std::size_t most_padded_arrays = 4096;
constexpr std::size_t tiny_bytes = 32;
constexpr std::size_t numpy_alignment = 16;

// Torch's shared storages begin at a page, or one header of 64 bytes after it.
bool may_be_shared_by_torch(const std::byte* storage_start) noexcept {
  const std::uintptr_t in_page = reinterpret_cast<std::uintptr_t>(storage_start) % 4096;
  return in_page == 0 || in_page == 64;
}

// Torch treats a tensor from `from_numpy` as private, even if the array views a shared tensor.
bool is_over_a_value(nb::handle tensor) {
  const nb::object array = ndarray_under(storage_implementation_of(tensor));
  return !array.is_none() && !callbacks::is_domain_array(array).is(Py_True);
}

}  // namespace

std::optional<ArrayTable::Added> ArrayTable::add(nb::handle object,
                                                 std::optional<std::string_view> name) {
  const std::optional<Library> library = library_of(object);
  if (!library) return std::nullopt;
  std::optional<std::uint32_t> index = by_object_.find(object.ptr());
  if (!index) {
    nb::object array = nb::borrow(object);
    std::optional<Place> place = add_by_policy(array, *library, name.has_value());
    if (!place) return std::nullopt;
    index = static_cast<std::uint32_t>(items_.size());
    by_object_.insert(array.ptr(), *index);
    items_.push_back({std::move(array), *std::move(place)});
  }
  const Place& place = items_[*index].place;
  if (name && !place.is_bytes) tensors_.name(place.tensor, *name);
  return Added{*index, place.is_bytes};
}

void ArrayTable::spend(std::uint64_t bytes) {
  if (budget_ == nullptr) return;
  budget_->is_exceeded |= bytes > budget_->bytes;
  if (budget_->is_exceeded) throw OutOfMemory("the cache has no room for the value");
  budget_->bytes -= bytes;
}

std::uint32_t ArrayTable::add_bytes(std::string_view bytes) {
  spend(bytes.size());
  const WithoutGil unlocked(should_release_gil(bytes.size()));
  return tensors_.add(
      domain().copy(bytes.data(), {static_cast<std::int64_t>(bytes.size())}, uint8));
}

std::string_view ArrayTable::move_into(Message& message) {
  if (snapshots_) snapshots_->finish();
  tensors_.move_into(message);
  return manifest_.bytes;
}

std::optional<ArrayTable::Place> ArrayTable::add_by_policy(nb::handle array, Library library,
                                                           bool named) {
  const bool may_refer = budget_ == nullptr || !budget_->copies_shared;
  if (library == Library::tensorlease && may_refer) {
    if (std::optional<Place> own = add_own(array); own || sharing_ == Sharing::in_place) return own;
  } else if (sharing_ != Sharing::copy) {
    if (has_own_reducer(library)) return std::nullopt;
    if (library == Library::numpy) return add_ndarray(array);
    return sharing_ == Sharing::in_place ? add_in_place(array) : add_snapshot(array);
  }
  const std::optional<PlainArray> source = plain_elements(array, library);
  if (!source) return std::nullopt;
  if (may_refer) {
    if (std::optional<Place> shared = add_reference(array, library, *source)) return shared;
  }
  return add_copy(array, library, *source, named && !source->is_bytes);
}

bool ArrayTable::has_own_reducer(Library library) {
  const bool is_torch = library == Library::torch;
  std::optional<bool>& known = has_own_reducer_[is_torch ? 0 : 1];
  if (!known) {
    known = (is_torch ? callbacks::has_own_tensor_reducer : callbacks::has_own_array_reducer)().is(
        Py_True);
  }
  return *known;
}

// Adds a `tensorlease.Tensor` of this domain. It never asks for the tensor's address, so that a
// process without a GPU can pass a GPU tensor on.
std::optional<ArrayTable::Place> ArrayTable::add_own(nb::handle array) {
  const PyTensor& own = as_py_tensor(array);
  if (!tensors_.is_in_domain(own.tensor().storage())) return std::nullopt;
  const std::uint32_t index = tensors_.add(own.tensor());
  manifest::write_record(manifest_, Library::tensorlease,
                         own.read_only ? manifest::is_read_only : 0, index);
  return Place{index};
}

// Moves a torch tensor's storage into the domain. Returns nothing if the tensor must be pickled.
std::optional<ArrayTable::Place> ArrayTable::add_in_place(nb::handle tensor) {
  const std::optional<Elements> before = plain_torch_elements(tensor);
  if (!before || before->empty()) return std::nullopt;
  if (before->device) return add_in_place_on_gpu(tensor, *before);
  // A tensor that is in the domain already needs no Python code, unless it is over a numpy array.
  if (ndarray_under(storage_implementation_of(tensor)).is_none()) {
    const TorchStorage storage = torch_storage_of(tensor, *before);
    if (std::optional<Place> shared = add_torch_view(*before, storage)) {
      note_storage_of(tensor, before->data - storage.offset, storage.size);
      return shared;
    }
  }
  nb::object old_buffers = callbacks::share_tensor(tensor, domain());
  if (old_buffers.is_none()) return std::nullopt;
  old_buffers_.push_back(std::move(old_buffers));
  const std::optional<Elements> elements = plain_torch_elements(tensor);
  return elements ? add_torch_view(*elements, torch_storage_of(tensor, *elements)) : std::nullopt;
}

// Shares a torch tensor's whole storage where it is. Returns nothing if the tensor must be pickled.
std::optional<ArrayTable::Place> ArrayTable::add_in_place_on_gpu(nb::handle tensor,
                                                                 const Elements& elements) {
  if (PyLong_AsVoidPtr(callbacks::prepare_to_lend(tensor).ptr()) != elements.data)
    return std::nullopt;
  const auto [offset, size] = torch_storage_of(tensor, elements);
  const Elements whole{elements.data - offset, uint8,          {size}, {1}, false,
                       elements.device,        elements.stream};
  Tensor bytes = whole.view().find_lent();
  try {
    if (!bytes)
      bytes = share_gpu_elements(domain(), whole, lease_allocation(tensor), cuda::Owner::caches);
  } catch (const NotExportable&) {
    return std::nullopt;
  }
  const std::size_t first = bytes.byte_offset() + offset;
  if (!tensors_.is_in_domain(bytes.storage()) || first * 8 % elements.dtype.element_bits() != 0)
    return std::nullopt;
  const std::uint32_t index = tensors_.add(
      {bytes.storage(), elements.dtype, dims(elements.shape), dims(elements.strides), first});
  manifest::write_torch_view(manifest_, index, bytes.byte_offset(), size);
  note_storage_of(tensor, whole.data, size);
  return Place{index};
}

// Returns nothing if the tensor must be pickled.
std::optional<ArrayTable::Place> ArrayTable::add_snapshot(nb::handle tensor) {
  std::optional<Elements> elements = plain_torch_elements(tensor);
  if (!elements) return std::nullopt;
  TorchStorage storage = torch_storage_of(tensor, *elements);
  if (storage.size == 0 && !elements->device) {
    const std::uint32_t index =
        tensors_.add_view(tensors_.copy({}), elements->dtype, elements->shape, elements->strides);
    manifest::write_record(manifest_, Library::torch, manifest::is_value, index);
    return Place{};
  }
  if (elements->device || elements->empty()) {
    const PlainArray source{*std::move(elements)};
    const std::optional<Place> shared = add_reference(tensor, Library::torch, source);
    return shared ? *shared : add_copy(tensor, Library::torch, source, false);
  }

  const std::byte* start = elements->data - storage.offset;
  const bool is_lent = static_cast<bool>(detail::LentTensor::find(start));
  if (is_lent && !is_over_a_value(tensor)) {
    if (std::optional<Place> shared = add_torch_view(*elements, storage)) return shared;
  }
  if (is_lent || may_be_shared_by_torch(start)) {
    if (callbacks::is_sent_by_torch(owner_of_elements(tensor)).is(Py_True)) return std::nullopt;
    // The Python code of the callbacks may have moved the elements.
    elements = plain_torch_elements(tensor);
    if (!elements || elements->device || elements->empty()) return std::nullopt;
    storage = torch_storage_of(tensor, *elements);
  }
  if (!snapshots_) snapshots_.emplace(tensors_, manifest_);
  snapshots_->add(tensor, *elements, storage);
  return Place{};
}

// Adds a torch tensor by reference, with its whole torch storage, if that lies in the domain.
std::optional<ArrayTable::Place> ArrayTable::add_torch_view(const Elements& elements,
                                                            TorchStorage storage) {
  const std::byte* start = elements.data - storage.offset;
  Storage shared = detail::LentTensor::find(start);
  if (!tensors_.is_in_domain(shared)) return std::nullopt;
  const std::byte* base = shared.data();
  const std::uint32_t index =
      tensors_.add({std::move(shared), elements.dtype, dims(elements.shape), dims(elements.strides),
                    static_cast<std::size_t>(elements.data - base)});
  // Only sharing in place promises that one storage stays one object, which costs a Python call.
  if (sharing_ == Sharing::snapshot && elements.span() == storage.size) {
    manifest::write_record(manifest_, Library::torch, 0, index);
  } else {
    manifest::write_torch_view(manifest_, index, start - base, storage.size);
  }
  return Place{index};
}

// Adds a numpy array for a drop-in. Returns nothing if the array must be pickled.
std::optional<ArrayTable::Place> ArrayTable::add_ndarray(nb::handle array) {
  std::optional<PlainArray> source = ndarray_elements(array);
  if (source && detail::LentTensor::find(source->elements.data)) {
    const bool is_reference = callbacks::is_domain_array(array).is(Py_True);
    // The callback's Python code may have changed the array.
    source = ndarray_elements(array);
    if (source && is_reference) {
      std::optional<Place> shared = add_reference(array, Library::numpy, *source);
      if (shared || sharing_ == Sharing::in_place) return shared;
    }
  }
  if (!source || !can_imitate_pickle(*source)) return std::nullopt;
  add_value(*source);
  return Place{};
}

// Copies a numpy array's elements in the order in which numpy pickles them.
void ArrayTable::add_value(const PlainArray& source) {
  const Elements& elements = source.elements;
  TensorList::Copy copy;
  if (source.order != Order::neither) {
    copy = tensors_.claim_or_copy(
        {reinterpret_cast<const char*>(elements.data), static_cast<std::size_t>(elements.span())},
        numpy_alignment);
  } else {
    const auto gather = [&] {
      return domain().copy(elements.data, dims(elements.shape), elements.dtype,
                           dims(elements.strides));
    };
    const Tensor dense = without_gil(gather, should_release_gil(elements.shape, elements.dtype));
    copy = dense.nbytes() > TensorList::max_packed
               ? TensorList::Copy{dense.storage()}
               : tensors_.copy({static_cast<const char*>(dense.data()), dense.nbytes()},
                               numpy_alignment);
  }
  const bool is_column_major = source.order == Order::column_major;
  manifest::write_record(manifest_, Library::numpy,
                         manifest::is_value | (is_column_major ? manifest::is_column_major : 0),
                         tensors_.row_of(copy));
  manifest_.put(source.type_number);
  manifest_.put_size(copy.packed.offset);
  manifest_.put_size(elements.shape.size());
  for (const std::int64_t size : elements.shape) manifest_.put_size(size);
}

// Adds an array without a copy, if its elements lie in the domain.
std::optional<ArrayTable::Place> ArrayTable::add_reference(nb::handle array, Library library,
                                                           const PlainArray& source) {
  Tensor lent = find_shared(array, source.elements);
  if (!tensors_.is_in_domain(lent.storage())) return std::nullopt;
  const std::uint32_t index = tensors_.add(std::move(lent));
  manifest::write_record(manifest_, library, source.elements.read_only ? manifest::is_read_only : 0,
                         index);
  if (library == Library::numpy) manifest_.put(source.type_number);
  return Place{index, {}, source.is_bytes};
}

// Copies an array's own elements, without the gaps between them.
ArrayTable::Place ArrayTable::add_copy(nb::handle array, Library library, const PlainArray& source,
                                       bool named) {
  const Elements& elements = source.elements;
  const bool needs_tensor =
      named || expects_names_ || library != Library::numpy || items_.size() < many_arrays;
  Compaction plan(elements.dtype, dims(elements.shape), dims(elements.strides));
  const std::optional<Place> earlier = find_copy(elements, plan);
  const bool is_padded =
      needs_tensor || items_.size() < most_padded_arrays || plan.bytes > tiny_bytes;
  const std::size_t alignment = is_padded ? TensorList::tensor_alignment : numpy_alignment;
  Place place = earlier ? *earlier : copy(array, elements, plan, alignment);
  place.is_bytes = source.is_bytes;
  by_address_.insert(elements.data, static_cast<std::uint32_t>(items_.size()));
  if (place.tensor == none && (needs_tensor || place.copy.storage)) {
    place.tensor = tensors_.add_view(place.copy, elements.dtype, elements.shape, plan.strides);
  }

  const bool is_within = place.tensor == none;
  manifest::write_record(manifest_, library, is_within ? manifest::is_within_tensor : 0,
                         is_within ? tensors_.row_of(place.copy) : place.tensor);
  if (library == Library::numpy) manifest_.put(source.type_number);
  if (!is_within) return place;
  manifest_.put_size(place.copy.packed.offset);
  manifest_.put_size(plan.strides.size());
  for (std::size_t dim = 0; dim < plan.strides.size(); ++dim) {
    manifest_.put_signed(elements.shape[dim]);
    manifest_.put_signed(plan.strides[dim]);
  }
  return place;
}

// Returns the copy of an earlier array that has exactly these elements, if there is such a copy.
std::optional<ArrayTable::Place> ArrayTable::find_copy(const Elements& elements,
                                                       const Compaction& plan) const {
  const std::optional<std::uint32_t> index = by_address_.find(elements.data);
  if (!index || *index >= items_.size()) return std::nullopt;
  const Item& item = items_[*index];
  const std::optional<PlainArray> earlier =
      plain_elements(item.array, library_of(item.array).value_or(Library::tensorlease));
  if (!earlier || earlier->elements != elements) return std::nullopt;
  if (elements.device || plan.bytes == 0) return item.place;

  // A reducer may have changed the elements since they were copied, for example to reuse a buffer.
  const std::string_view copied(tensors_.data(item.place.copy), plan.bytes);
  std::string buffer;
  if (plan.gather(elements.data, buffer) != copied) return std::nullopt;
  return item.place;
}

ArrayTable::Place ArrayTable::copy(nb::handle array, const Elements& elements,
                                   const Compaction& plan, std::size_t alignment) {
  if (!elements.device || (budget_ != nullptr && budget_->counts_gpu)) spend(plan.bytes);
  if (elements.device) {
    detail::check_can_send(*elements.device, elements.stream);
    return {tensors_.add(copy_array(domain(), array, nb::none()))};
  }
  const nb::object owner = should_release_gil(plan.bytes) ? owner_of_elements(array) : nb::object();
  return {none, tensors_.compact(elements.data, plan, alignment)};
}

}  // namespace tensorlease::python
