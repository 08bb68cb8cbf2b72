// SPDX-License-Identifier: Apache-2.0
// Deciding which bytes of a torch storage a snapshot takes, and copying them.
#include "codec/snapshots.hpp"

#include "codec/manifest.hpp"

namespace tensorlease::python {

namespace {

// A storage of up to this size is copied whole, however little of it is viewed.
constexpr std::int64_t small_storage = 4 << 10;

// A view that spans up to 256 KiB keeps its strides, however wide its gaps are.
constexpr detail::LayoutOptions layout_options{.aliasing = detail::Aliasing::touching_views,
                                               .small_span = 256 << 10};

bool fills_its_storage(const Elements& elements, TorchStorage storage) noexcept {
  return storage.offset == 0 && elements.span() == storage.size &&
         (storage.size <= layout_options.small_span ||
          2 * bytes_of_elements(elements.shape, elements.dtype) >=
              static_cast<double>(storage.size));
}

std::string_view bytes_of(nb::handle storage) {
  return {static_cast<const char*>(PyLong_AsVoidPtr(storage.attr("data_ptr")().ptr())),
          nb::cast<std::size_t>(storage.attr("nbytes")())};
}

}  // namespace

void Snapshots::add(nb::handle tensor, const Elements& elements, TorchStorage storage) {
  if (!fills_its_storage(elements, storage) || by_address_.find(elements.data)) {
    views_.push_back({owner_of_elements(tensor), storage.offset, elements, manifest_.bytes.size()});
    return;
  }
  const auto size = static_cast<std::size_t>(storage.size);
  const nb::object owner = size > TensorList::max_packed ? owner_of_elements(tensor) : nb::object();
  TensorList::Copy copy =
      tensors_.claim_or_copy({reinterpret_cast<const char*>(elements.data), size});
  manifest::write_record(manifest_, Library::torch, 0,
                         tensors_.add_view(copy, elements.dtype, elements.shape, elements.strides));
  by_address_.insert(elements.data, static_cast<std::uint32_t>(whole_copies_.size()));
  whole_copies_.push_back({nb::borrow(tensor), std::move(copy), storage.size});
}

void Snapshots::finish() {
  if (views_.empty()) return;
  std::vector<View*> sorted;
  sorted.reserve(views_.size());
  for (View& view : views_) sorted.push_back(&view);
  const auto storage_of = [](const View* view) { return view->storage.ptr(); };
  std::ranges::sort(sorted, {}, storage_of);
  for (auto first = sorted.begin(); first != sorted.end();) {
    const auto last = std::ranges::upper_bound(sorted, storage_of(*first), {}, storage_of);
    copy_views({first, last});
    first = last;
  }

  std::string merged;
  std::size_t done = 0;
  for (const View& view : views_) {
    merged.append(manifest_.bytes, done, view.manifest_offset - done).append(view.record.bytes);
    done = view.manifest_offset;
  }
  manifest_.bytes = std::move(merged.append(manifest_.bytes, done));
}

// Copies the views of one storage.
void Snapshots::copy_views(std::span<View* const> views) {
  std::vector<detail::SourceView> sources;
  for (const View* view : views) {
    const Elements& elements = view->elements;
    sources.push_back(
        {0, view->offset, elements.dtype, dims(elements.shape), dims(elements.strides)});
  }
  const detail::CopyPlan plan = detail::plan_layout(sources, layout_options);
  const nb::handle storage = views.front()->storage;
  const std::int64_t end = std::ranges::max(plan.runs, {}, &detail::Run::end).end;
  const auto read = [&] {
    const std::string_view bytes = bytes_of(storage);
    if (std::cmp_less(bytes.size(), end)) {
      throw InvalidArgument("a tensor's storage was shrunk while the tensor was being sent");
    }
    return bytes;
  };

  const std::string_view bytes = read();
  const auto size = static_cast<std::int64_t>(bytes.size());
  std::int64_t viewed = 0;
  for (const detail::Run& run : plan.runs) viewed += run.is_compacted ? 0 : run.end - run.begin;
  const WholeCopy* earlier = find_whole_copy(storage, bytes);
  if (earlier != nullptr || size <= small_storage || 2 * viewed >= size) {
    const TensorList::Copy copy =
        earlier != nullptr ? earlier->copy : tensors_.claim_or_copy(read());
    for (View* view : views) write_record(*view, copy, 0, size);
    return;
  }
  std::vector<TensorList::Copy> copies;
  copies.reserve(plan.runs.size());
  const auto compaction_of = [&](std::size_t view) {
    return detail::Compaction(sources[view].dtype, sources[view].shape, sources[view].strides);
  };
  for (const detail::Run& run : plan.runs) {
    // Each copy can wait, and signal handlers run meanwhile, so the storage is read again.
    const std::string_view part = read().substr(run.begin, run.end - run.begin);
    const auto* first = reinterpret_cast<const std::byte*>(part.data());
    copies.push_back(run.is_compacted ? tensors_.compact(first, compaction_of(run.view))
                                      : tensors_.copy(part));
  }
  for (std::size_t index = 0; index < views.size(); ++index) {
    View& view = *views[index];
    detail::Run run = plan.runs[plan.run_of_view[index]];
    if (run.is_compacted) {
      view.elements.strides = compaction_of(index).strides;
      run.end = run.begin + view.elements.span();
    }
    write_record(view, copies[plan.run_of_view[index]], run.begin, run.end);
  }
}

// Two storages can lie over the same bytes, as with `from_numpy`. Torch sends those separately.
const Snapshots::WholeCopy* Snapshots::find_whole_copy(nb::handle storage,
                                                       std::string_view bytes) const {
  const std::optional<std::uint32_t> index = by_address_.find(bytes.data());
  if (!index) return nullptr;
  const WholeCopy& found = whole_copies_[*index];
  const bool is_same =
      std::cmp_equal(found.size, bytes.size()) && owner_of_elements(found.tensor).is(storage);
  return is_same ? &found : nullptr;
}

// `copy` has the bytes from `begin` to `end` of the view's storage.
void Snapshots::write_record(View& view, const TensorList::Copy& copy, std::int64_t begin,
                             std::int64_t end) {
  const Elements& elements = view.elements;
  const std::int64_t offset = view.offset - begin;
  const std::uint32_t index =
      tensors_.add_view(copy, elements.dtype, elements.shape, elements.strides, offset);
  if (elements.span() == end - begin) {
    manifest::write_record(view.record, Library::torch, 0, index);
  } else {
    manifest::write_torch_view(view.record, index, copy.packed.offset, end - begin);
  }
}

}  // namespace tensorlease::python
