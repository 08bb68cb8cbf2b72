// SPDX-License-Identifier: Apache-2.0
// The layout planner: the compaction of one view, and the grouping of views into runs.
#include "tensorlease/core/layout_planner.hpp"

#include <cstdlib>
#include <map>
#include <numeric>
#include <tuple>

#include "tensorlease/core/shape.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

namespace {

// Every storage is aligned to this many bytes, so no element can need more.
constexpr std::int64_t storage_alignment = 64;

bool is_empty(Dims shape) noexcept { return std::ranges::count(shape, 0) != 0; }

// Returns a key that is equal for identical views.
auto identity_of(const SourceView& view) {
  return std::tuple(view.storage, view.byte_offset, to_string(view.dtype),
                    std::vector(view.shape.begin(), view.shape.end()),
                    std::vector(view.strides.begin(), view.strides.end()));
}

// Returns the bytes from the first element of view number `index` to its last.
Run span_of(std::span<const SourceView> views, std::size_t index) {
  const SourceView& view = views[index];
  const auto [begin, end] = reach_of(view.shape, view.strides, view.dtype);
  return {view.storage, view.byte_offset + begin, view.byte_offset + end, index};
}

bool is_worth_compacting(const SourceView& view, const Run& span, LayoutOptions options) {
  const std::int64_t size = span.end - span.begin;
  if (size <= options.small_span) return false;
  if (options.aliasing == Aliasing::touching_views) {
    return std::cmp_greater(size, 2 * Compaction(view.dtype, view.shape, view.strides).bytes);
  }
  double bytes = view.dtype.element_bits() / 8.;
  for (const std::int64_t extent : view.shape) bytes *= static_cast<double>(extent);
  return static_cast<double>(size) >= bytes + 1;
}

// Returns the runs of the views that keep their gaps, sorted by storage and by offset.
std::vector<Run> merge_spans(std::span<const SourceView> views, LayoutOptions options) {
  std::vector<Run> spans;
  for (std::size_t index = 0; index < views.size(); ++index) {
    if (!is_empty(views[index].shape)) spans.push_back(span_of(views, index));
  }
  std::ranges::sort(spans, {}, [](const Run& span) { return std::pair(span.storage, span.begin); });

  const bool joins_all = options.aliasing == Aliasing::whole_storage;
  const auto by_storage = [](const Run& a, const Run& b) { return a.storage < b.storage; };
  std::vector<Run> runs;
  for (const Run& span : spans) {
    const auto [first, last] = std::equal_range(spans.begin(), spans.end(), span, by_storage);
    const bool must_alias = joins_all && last - first > 1;
    if (!must_alias && is_worth_compacting(views[span.view], span, options)) continue;
    if (runs.empty() || runs.back().storage != span.storage ||
        (!joins_all && runs.back().end < span.begin)) {
      runs.push_back(span);
    } else if (runs.back().end < span.end) {
      runs.back() = {span.storage, runs.back().begin, span.end, span.view};
    }
  }
  return runs;
}

}  // namespace

DimList memory_order(Dims strides) {
  DimList order(strides.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {},
                    [&](std::int64_t dim) { return std::pair(-std::abs(strides[dim]), dim); });
  return order;
}

Compaction::Compaction(DType element_type, Dims shape, Dims view_strides)
    : dtype(element_type), strides(view_strides.begin(), view_strides.end()) {
  if (is_empty(shape)) return;
  const DimList order = memory_order(view_strides);
  std::int64_t count = 1;
  for (std::size_t at = order.size(); at-- > 0;) {
    const std::int64_t dim = order[at];
    if (shape[dim] == 1 || strides[dim] == 0) continue;
    source_shape.insert(source_shape.begin(), shape[dim]);
    source_strides.insert(source_strides.begin(), strides[dim]);
    is_dense &= strides[dim] == count;
    strides[dim] = count;
    count *= shape[dim];
  }
  if (__builtin_mul_overflow(count, dtype.element_bits(), &bytes)) {
    throw InvalidArgument(cat("the size of an array of ", count, " elements overflows"));
  }
  bytes = bytes / 8 + (bytes % 8 != 0 ? 1 : 0);
}

std::string_view Compaction::gather(const std::byte* data, std::string& buffer) const {
  if (is_dense) return {reinterpret_cast<const char*>(data), bytes};
  buffer.resize(bytes);
  copy_elements(reinterpret_cast<std::byte*>(buffer.data()), data, dims(source_shape),
                dims(source_strides), dtype);
  return buffer;
}

CopyPlan plan_layout(std::span<const SourceView> views, LayoutOptions options) {
  const std::vector<Run> merged = merge_spans(views, options);
  CopyPlan plan{merged, std::vector(views.size(), CopyPlan::no_run)};
  std::map<decltype(identity_of({})), std::size_t> compacted;
  const auto end_of = [](const Run& run) { return std::pair(run.storage, run.end); };
  for (std::size_t index = 0; index < views.size(); ++index) {
    if (is_empty(views[index].shape)) continue;
    Run span = span_of(views, index);
    const auto around = std::ranges::lower_bound(merged, end_of(span), {}, end_of);
    if (around != merged.end() && around->storage == span.storage && around->begin <= span.begin) {
      plan.run_of_view[index] = around - merged.begin();
      const std::int64_t element_size = (views[index].dtype.element_bits() + 7) / 8;
      std::int64_t& begin = plan.runs[plan.run_of_view[index]].begin;
      begin -= begin % std::max(options.alignment, std::gcd(element_size, storage_alignment));
    } else {
      const auto [entry, is_new] = compacted.emplace(identity_of(views[index]), plan.runs.size());
      span.is_compacted = true;
      if (is_new) plan.runs.push_back(span);
      plan.run_of_view[index] = entry->second;
    }
  }
  return plan;
}

}  // namespace tensorlease::detail
