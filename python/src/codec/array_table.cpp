// SPDX-License-Identifier: Apache-2.0
// Adding arrays to a message, by sharing, copying or packing them.
#include "codec/array_table.hpp"

#include "arrays/copy.hpp"
#include "gil.hpp"

namespace tensorlease::python {

using detail::Compaction;

namespace {

constexpr std::size_t tensor_alignment = 64;
// After this many arrays, a small numpy array without a name is described in the manifest instead
// of being a tensor. On both sides, a tensor takes several times the memory of such an array.
constexpr std::size_t many_arrays = 64;
constexpr std::size_t numpy_alignment = 16;

}  // namespace

std::optional<ArrayTable::Added> ArrayTable::add(nb::handle object,
                                                 std::optional<std::string_view> name) {
  const std::optional<Library> library = library_of(object);
  if (!library) return std::nullopt;
  if (const std::optional<std::uint32_t> same = by_object_.find(object.ptr())) {
    const Item& item = items_[*same];
    if (name && !item.is_bytes) name_entry(item.place.entry, *name);
    return Added{*same, item.is_bytes};
  }

  nb::object array = nb::borrow(object);
  std::optional<Place> place;
  bool is_bytes = false;
  if (*library == Library::tensorlease) place = add_own(array);
  if (sharing_ == Sharing::in_place && *library == Library::torch) place = add_in_place(array);
  if (!place && (sharing_ == Sharing::copy || *library == Library::numpy)) {
    if (const std::optional<PlainArray> source = plain_elements(array, *library)) {
      is_bytes = source->is_bytes;
      place = add_elements(array, *library, *source, name && !is_bytes);
    }
  }
  if (!place) return std::nullopt;

  if (name && !is_bytes) name_entry(place->entry, *name);
  const auto index = static_cast<std::uint32_t>(items_.size());
  by_object_.insert(array.ptr(), index);
  items_.push_back({std::move(array), *place, is_bytes});
  return Added{index, is_bytes};
}

std::uint32_t ArrayTable::add_bytes(std::string_view bytes) {
  const WithoutGil unlocked(should_release_gil(bytes.size()));
  return add_entry(domain_.copy(bytes.data(), {static_cast<std::int64_t>(bytes.size())}, uint8));
}

std::uint32_t ArrayTable::add_entry(Tensor tensor) {
  entries_.push_back({std::nullopt, std::move(tensor)});
  return static_cast<std::uint32_t>(entries_.size() - 1);
}

void ArrayTable::name_entry(std::uint32_t entry, std::string_view name) {
  if (entries_[entry].name) {
    entries_.push_back({std::string(name), {}, entry});
  } else {
    entries_[entry].name = name;
  }
}

void ArrayTable::write_record(Library library, std::uint8_t flags, std::uint32_t entry) {
  manifest_.put(static_cast<std::uint8_t>(static_cast<std::uint8_t>(library) | flags));
  manifest_.put_size(entry);
}

// Adds a `tensorlease.Tensor` of this domain. It never asks for the tensor's address, so that a
// process without a GPU can pass a GPU tensor on.
std::optional<ArrayTable::Place> ArrayTable::add_own(nb::handle array) {
  const PyTensor& own = as_py_tensor(array);
  if (!is_in_domain(own.tensor().storage())) return std::nullopt;
  const Place place{add_entry(own.tensor())};
  write_record(Library::tensorlease, own.read_only ? manifest::is_read_only : 0, place.entry);
  return place;
}

// Moves a torch tensor's storage into the domain. Returns nothing if the tensor must be pickled.
std::optional<ArrayTable::Place> ArrayTable::add_in_place(nb::handle array) {
  if (const auto before = plain_torch_elements(array); !before || before->device)
    return std::nullopt;
  const nb::object storage = callbacks::share_tensor(array, domain_);
  if (storage.is_none()) return std::nullopt;
  if (nb::object old = storage[2]; !old.is_none()) old_buffers_.push_back(std::move(old));
  const auto* start = static_cast<std::byte*>(PyLong_AsVoidPtr(nb::object(storage[0]).ptr()));
  const std::optional<Elements> elements = plain_torch_elements(array);
  Storage shared = detail::LentTensor::find(start);
  if (!elements || !is_in_domain(shared)) return std::nullopt;

  const std::byte* base = shared.data();
  const auto size = nb::cast<std::uint64_t>(storage[1]);
  const Place place{
      add_entry({std::move(shared), elements->dtype, dims(elements->shape), dims(elements->strides),
                 static_cast<std::size_t>(elements->data - base)})};
  write_record(Library::torch, manifest::has_torch_storage, place.entry);
  manifest_.put_size(start - base);
  manifest_.put_size(size);
  return place;
}

ArrayTable::Place ArrayTable::add_elements(nb::handle array, Library library,
                                           const PlainArray& source, bool named) {
  const Elements& elements = source.elements;
  const auto finish = [&](Place place, std::uint8_t flags, std::uint32_t entry) {
    write_record(library, flags, entry);
    if (library == Library::numpy) manifest_.put(source.type_number);
    return place;
  };
  if (sharing_ == Sharing::copy) {
    if (Tensor lent = elements.view().find_lent(); is_in_domain(lent.storage())) {
      const std::uint32_t entry = add_entry(std::move(lent));
      return finish({entry}, elements.read_only ? manifest::is_read_only : 0, entry);
    }
  }
  const bool needs_tensor =
      named || expects_names_ || library != Library::numpy || items_.size() < many_arrays;
  Compaction plan(elements.dtype, dims(elements.shape), dims(elements.strides));
  const std::optional<Place> earlier = find_copy(elements, plan);
  const std::size_t alignment = needs_tensor ? tensor_alignment : numpy_alignment;
  Place place = earlier ? *earlier : copy(array, elements, plan, alignment);
  if (sharing_ == Sharing::copy) {
    by_address_.insert(elements.data, static_cast<std::uint32_t>(items_.size()));
  }
  if (place.entry != none) return finish(place, 0, place.entry);

  DimList& strides = plan.strides;
  if (needs_tensor) {
    place.entry = add_entry({});
    packed_views_.push_back({place, elements.dtype, elements.shape, std::move(strides)});
    return finish(place, 0, place.entry);
  }
  const auto [pack, offset] = place.packed;
  if (pack >= pack_entries_.size()) pack_entries_.resize(pack + 1, none);
  if (pack_entries_[pack] == none) pack_entries_[pack] = add_entry({});
  finish(place, manifest::is_within_tensor, pack_entries_[pack]);
  manifest_.put_size(offset);
  manifest_.put_size(strides.size());
  for (std::size_t dim = 0; dim < strides.size(); ++dim) {
    manifest_.put_signed(elements.shape[dim]);
    manifest_.put_signed(strides[dim]);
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
  const auto& [entry, packed] = item.place;
  const char* copied = packed.pack == none ? static_cast<const char*>(entries_[entry].tensor.data())
                                           : packer_.data(packed);
  std::string buffer;
  if (plan.gather(elements.data, buffer) != std::string_view(copied, plan.bytes))
    return std::nullopt;
  return item.place;
}

ArrayTable::Place ArrayTable::copy(nb::handle array, const Elements& elements,
                                   const Compaction& plan, std::size_t alignment) {
  if (elements.device) return {add_entry(copy_array(domain_, array, nb::none()))};
  if (plan.bytes <= packer_.max_item) {
    std::string buffer;
    return {none, packer_.add(plan.gather(elements.data, buffer), alignment)};
  }
  const nb::object owner = should_release_gil(plan.bytes) ? owner_of_elements(array) : nb::object();
  const WithoutGil unlocked(should_release_gil(plan.bytes));
  const Tensor dense = domain_.copy(elements.data, dims(plan.source_shape), elements.dtype,
                                    dims(plan.source_strides));
  return {add_entry({dense.storage(), elements.dtype, dims(elements.shape), dims(plan.strides)})};
}

Storage ArrayTable::PackAllocator::operator()(std::size_t size) const {
  return may_wait([&] { return domain.allocate(size); });
}

void ArrayTable::move_into(Message& message) {
  const std::span<const Storage> packs = packer_.finish();
  for (std::size_t pack = 0; pack < pack_entries_.size(); ++pack) {
    if (pack_entries_[pack] == none) continue;
    const auto size = static_cast<std::int64_t>(packs[pack].size());
    entries_[pack_entries_[pack]].tensor = {packs[pack], uint8, {size}};
  }
  for (const auto& [place, dtype, shape, strides] : packed_views_) {
    entries_[place.entry].tensor = {packs[place.packed.pack], dtype, dims(shape), dims(strides),
                                    place.packed.offset};
  }
  for (auto& [name, tensor, alias_of] : entries_) {
    if (alias_of != none) tensor = message.begin()[alias_of].tensor;
    // UTF-8 never has the byte 0xff, so a generated name differs from every key of a dict.
    message.add(name ? *std::move(name) : '\xff' + std::to_string(message.size()),
                std::move(tensor));
  }
}

}  // namespace tensorlease::python
