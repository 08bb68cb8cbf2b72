// SPDX-License-Identifier: Apache-2.0
#include "codec/cargo.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "arrays/copy.hpp"
#include "gil.hpp"

namespace tensorlease::python {

namespace {

// Keeping one packed array keeps its whole pack, so packs stay small.
constexpr std::size_t largest_packed = 16 << 10;
constexpr std::size_t largest_pack = 256 << 10;
constexpr std::size_t tensor_alignment = 64;
// After this many arrays, small numpy arrays with no name get no tensor each. A tensor takes
// several times the memory of such an array, on both sides.
constexpr std::size_t many_arrays = 64;
constexpr std::size_t numpy_alignment = 16;

}  // namespace

// How to copy an array with no gaps, keeping the order of its dimensions in memory, and storing a
// broadcast dimension once.
struct Compaction {
  explicit Compaction(const Elements& elements) : strides(elements.strides) {
    if (elements.empty()) return;
    DimList order;
    for (std::size_t dim = 0; dim < strides.size(); ++dim) {
      if (elements.shape[dim] > 1 && strides[dim] != 0) order.push_back(static_cast<int>(dim));
    }
    std::ranges::sort(order, std::less{},
                      [&](std::int64_t dim) { return std::pair(-std::abs(strides[dim]), dim); });
    for (const std::int64_t dim : order) {
      source_shape.push_back(elements.shape[dim]);
      source_strides.push_back(strides[dim]);
    }
    std::int64_t count = 1;
    std::ranges::reverse(order);
    for (const std::int64_t dim : order) {
      is_dense &= strides[dim] == count;
      strides[dim] = count;
      count *= elements.shape[dim];
    }
    if (__builtin_mul_overflow(count, elements.dtype.element_bits(), &bytes)) {
      throw InvalidArgument("the size of an array of " + std::to_string(count) +
                            " elements overflows");
    }
    bytes = bytes / 8 + (bytes % 8 != 0 ? 1 : 0);
  }

  DimList strides;  // of the copy
  DimList source_shape;
  DimList source_strides;
  std::size_t bytes = 0;
  bool is_dense = true;  // so that one memcpy copies it
};

namespace {

// Calls `visit(bytes)` for the runs of elements at `from`, which are `size` bytes each, in
// row-major order.
template <typename Visit>
void for_each_run(const char* from, Dims shape, Dims strides, std::int64_t size,
                  const Visit& visit) {
  if (shape.empty() || (shape.size() == 1 && strides[0] == 1)) {
    visit(std::string_view(from, shape.empty() ? size : shape[0] * size));
    return;
  }
  for (std::int64_t index = 0; index < shape[0]; ++index) {
    for_each_run(from + index * strides[0] * size, shape.subspan(1), strides.subspan(1), size,
                 visit);
  }
}

// The same for the bytes that a copy of `elements` has. Unless dense, they must be whole bytes.
template <typename Visit>
void for_each_run(const Elements& elements, const Compaction& plan, const Visit& visit) {
  const auto* from = reinterpret_cast<const char*>(elements.data);
  if (plan.is_dense) return visit(std::string_view(from, plan.bytes));
  for_each_run(from, dims(plan.source_shape), dims(plan.source_strides),
               elements.dtype.element_bits() / 8, visit);
}

std::optional<NdarrayElements> any_elements(nb::handle array, Library library) {
  if (library == Library::numpy) return ndarray_elements(array);
  std::optional<Elements> elements = plain_elements(array, library);
  if (!elements) return std::nullopt;
  return NdarrayElements{*std::move(elements)};
}

}  // namespace

std::optional<Cargo::Added> Cargo::add(nb::handle object, std::optional<std::string_view> name) {
  const std::optional<Library> library = library_of(object);
  if (!library) return std::nullopt;
  if (const std::optional<std::uint32_t> same = by_object_.find(object.ptr())) {
    const Item& item = items_[*same];
    if (name && !item.is_bytes) name_slot(item.place.slot, *name);
    return Added{*same, item.is_bytes};
  }

  nb::object array = nb::borrow(object);
  std::optional<Place> place;
  bool is_bytes = false;
  if (*library == Library::tensorlease) place = add_own(array);
  if (sharing_ == Sharing::in_place && *library == Library::torch) place = add_in_place(array);
  if (!place && (sharing_ == Sharing::copy || *library == Library::numpy)) {
    if (const std::optional<NdarrayElements> source = any_elements(array, *library)) {
      is_bytes = source->is_bytes;
      place = add_elements(array, *library, *source, name && !is_bytes);
    }
  }
  if (!place) return std::nullopt;

  if (name && !is_bytes) name_slot(place->slot, *name);
  const auto index = static_cast<std::uint32_t>(items_.size());
  by_object_.insert(array.ptr(), index);
  items_.push_back({std::move(array), *place, is_bytes});
  return Added{index, is_bytes};
}

std::uint32_t Cargo::add_bytes(std::string_view bytes) {
  Tensor row;
  {
    const WithoutGil unlocked(should_release_gil(bytes.size()));
    row = domain_.copy(bytes.data(), {static_cast<std::int64_t>(bytes.size())}, uint8);
  }
  return add_slot(std::move(row));
}

std::uint32_t Cargo::add_slot(Tensor tensor) {
  slots_.push_back({std::nullopt, std::move(tensor)});
  return static_cast<std::uint32_t>(slots_.size() - 1);
}

void Cargo::name_slot(std::uint32_t slot, std::string_view name) {
  if (slots_[slot].name) {
    slots_.push_back({std::string(name), {}, slot});
  } else {
    slots_[slot].name = name;
  }
}

void Cargo::write_record(Library library, std::uint8_t flags, std::uint32_t slot) {
  manifest_.put(static_cast<std::uint8_t>(static_cast<std::uint8_t>(library) | flags));
  manifest_.put_size(slot);
}

// This asks for no address, so that a GPU tensor can be passed on by a process that has no GPU.
std::optional<Cargo::Place> Cargo::add_own(nb::handle array) {
  const PyTensor& own = as_py_tensor(array);
  if (!is_here(own.tensor().storage())) return std::nullopt;
  const Place place{add_slot(own.tensor())};
  write_record(Library::tensorlease, own.read_only ? manifest::is_read_only : 0, place.slot);
  return place;
}

// Moves a torch tensor's storage into the domain. Nothing if the tensor has to be pickled instead.
std::optional<Cargo::Place> Cargo::add_in_place(nb::handle array) {
  if (const std::optional<Elements> before = plain_elements(array, Library::torch);
      !before || before->device) {
    return std::nullopt;
  }
  const nb::object storage = callbacks::share_tensor(array, domain_);
  if (storage.is_none()) return std::nullopt;
  if (nb::object vacated = storage[2]; !vacated.is_none()) vacated_.push_back(std::move(vacated));
  const auto* start = static_cast<std::byte*>(PyLong_AsVoidPtr(nb::object(storage[0]).ptr()));
  const std::optional<Elements> elements = plain_elements(array, Library::torch);
  Storage shared = detail::LentTensor::find(start);
  if (!elements || !is_here(shared)) return std::nullopt;

  const std::byte* base = shared.data();
  const auto size = nb::cast<std::uint64_t>(storage[1]);
  const Place place{
      add_slot({std::move(shared), elements->dtype, dims(elements->shape), dims(elements->strides),
                static_cast<std::size_t>(elements->data - base)})};
  write_record(Library::torch, manifest::has_torch_storage, place.slot);
  manifest_.put_size(start - base);
  manifest_.put_size(size);
  return place;
}

Cargo::Place Cargo::add_elements(nb::handle array, Library library, const NdarrayElements& source,
                                 bool named) {
  const Elements& elements = source.elements;
  const auto finish = [&](Place place, std::uint8_t flags, std::uint32_t slot) {
    write_record(library, flags, slot);
    if (library == Library::numpy) manifest_.put(source.type_number);
    return place;
  };
  if (sharing_ == Sharing::copy) {
    if (Tensor lent = elements.view().find_lent(); is_here(lent.storage())) {
      const std::uint32_t slot = add_slot(std::move(lent));
      return finish({slot}, elements.read_only ? manifest::is_read_only : 0, slot);
    }
  }
  const bool needs_tensor =
      named || expects_names_ || library != Library::numpy || items_.size() < many_arrays;
  Compaction plan(elements);
  const std::optional<Place> earlier = find_copy(elements, plan);
  const std::size_t alignment = needs_tensor ? tensor_alignment : numpy_alignment;
  Place place = earlier ? *earlier : copy(array, elements, plan, alignment);
  if (sharing_ == Sharing::copy) {
    by_address_.insert(elements.data, static_cast<std::uint32_t>(items_.size()));
  }
  if (place.slot != none) return finish(place, 0, place.slot);

  DimList& strides = plan.strides;
  if (needs_tensor) {
    place.slot = add_slot({});
    packed_views_.push_back({place, elements.dtype, elements.shape, std::move(strides)});
    return finish(place, 0, place.slot);
  }
  if (packs_[place.pack].slot == none) packs_[place.pack].slot = add_slot({});
  finish(place, manifest::is_within_tensor, packs_[place.pack].slot);
  manifest_.put_size(place.offset);
  manifest_.put_size(strides.size());
  for (std::size_t dim = 0; dim < strides.size(); ++dim) {
    manifest_.put_signed(elements.shape[dim]);
    manifest_.put_signed(strides[dim]);
  }
  return place;
}

// The copy of an earlier array that has exactly these elements.
std::optional<Cargo::Place> Cargo::find_copy(const Elements& elements,
                                             const Compaction& plan) const {
  const std::optional<std::uint32_t> index = by_address_.find(elements.data);
  if (!index || *index >= items_.size()) return std::nullopt;
  const Item& item = items_[*index];
  const std::optional<NdarrayElements> earlier =
      any_elements(item.array, library_of(item.array).value_or(Library::tensorlease));
  if (!earlier || earlier->elements != elements) return std::nullopt;
  if (elements.device || plan.bytes == 0) return item.place;
  if (!plan.is_dense && elements.dtype.element_bits() % 8 != 0) return std::nullopt;

  // A reducer may have written there since, as one that reuses a buffer does.
  bool is_unchanged = true;
  const char* copied = bytes_at(item.place);
  for_each_run(elements, plan, [&](std::string_view run) {
    is_unchanged = is_unchanged && run == std::string_view(copied, run.size());
    copied += run.size();
  });
  return is_unchanged ? std::optional(item.place) : std::nullopt;
}

const char* Cargo::bytes_at(Place place) const {
  if (place.pack == none) return static_cast<const char*>(slots_[place.slot].tensor.data());
  const Storage& closed = packs_[place.pack].storage;
  return (closed ? reinterpret_cast<const char*>(closed.data()) : open_pack_.data()) + place.offset;
}

Cargo::Place Cargo::copy(nb::handle array, const Elements& elements, const Compaction& plan,
                         std::size_t alignment) {
  if (elements.device) return {add_slot(copy_array(domain_, array, nb::none()))};
  const std::int64_t bits = elements.dtype.element_bits();
  if (plan.bytes > largest_packed || (!plan.is_dense && bits % 8 != 0)) {
    const nb::object owner =
        should_release_gil(plan.bytes) ? owner_of_elements(array) : nb::object();
    Tensor dense;
    {
      const WithoutGil unlocked(should_release_gil(plan.bytes));
      dense = domain_.copy(elements.data, dims(plan.source_shape), elements.dtype,
                           dims(plan.source_strides));
    }
    return {add_slot({dense.storage(), elements.dtype, dims(elements.shape), dims(plan.strides)})};
  }

  if (packs_.empty() || packs_.back().storage) packs_.emplace_back();
  const auto pack = static_cast<std::uint32_t>(packs_.size() - 1);
  if (plan.bytes == 0) return {none, pack, 0};
  const std::size_t offset = (open_pack_.size() + alignment - 1) / alignment * alignment;
  open_pack_.resize(offset);
  for_each_run(elements, plan, [this](std::string_view run) { open_pack_.append(run); });
  if (open_pack_.size() > largest_pack - largest_packed) close_pack();
  return {none, pack, static_cast<std::uint32_t>(offset)};
}

void Cargo::close_pack() {
  // A pack of empty arrays gets a byte too, so that they have an address in shared memory.
  if (open_pack_.empty()) open_pack_.push_back('\0');
  const WithoutGil unlocked(should_release_gil(open_pack_.size()));
  packs_.back().storage = domain_.allocate(open_pack_.size());
  std::memcpy(packs_.back().storage.data(), open_pack_.data(), open_pack_.size());
  open_pack_.clear();
}

void Cargo::load(Message& message) {
  if (!packs_.empty() && !packs_.back().storage) close_pack();
  for (const auto& [storage, slot] : packs_) {
    if (slot == none) continue;
    slots_[slot].tensor = {storage, uint8, {static_cast<std::int64_t>(storage.size())}};
  }
  for (const auto& [place, dtype, shape, strides] : packed_views_) {
    slots_[place.slot].tensor = {packs_[place.pack].storage, dtype, dims(shape), dims(strides),
                                 place.offset};
  }
  for (auto& [name, tensor, same_as] : slots_) {
    if (same_as != none) tensor = message.begin()[same_as].tensor;
    // No UTF-8 has the byte 0xff, so these names differ from every key.
    message.add(name ? *std::move(name) : '\xff' + std::to_string(message.size()),
                std::move(tensor));
  }
}

}  // namespace tensorlease::python
