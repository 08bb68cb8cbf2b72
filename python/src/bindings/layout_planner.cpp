// SPDX-License-Identifier: Apache-2.0
// The layout planner's functions for Python code that copies torch tensors with torch's own calls.
#include "tensorlease/core/layout_planner.hpp"

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.hpp"

namespace tensorlease::python {

namespace {

using Sizes = std::vector<std::int64_t>;
// A view's element size in bytes, then its offset, its shape and its strides in elements.
using Geometry = std::tuple<std::uint16_t, std::int64_t, Sizes, Sizes>;

nb::tuple plan_storage_copy(const std::vector<Geometry>& geometries) {
  std::vector<detail::SourceView> views;
  views.reserve(geometries.size());
  for (const auto& [size, offset, shape, strides] : geometries) {
    views.push_back({0, offset * size, {DType::Code::unsigned_int, 8, size}, shape, strides});
  }
  const detail::Run run = detail::plan_layout(views, {detail::Aliasing::whole_storage}).runs.at(0);
  return nb::make_tuple(run.begin, run.end, run.view, run.is_compacted);
}

}  // namespace

void bind_layout_planner(nb::module_& module) {
  module.def("_plan_storage_copy", plan_storage_copy);
  module.def("_memory_order", [](const Sizes& strides) {
    const detail::DimList order = detail::memory_order(strides);
    return Sizes(order.begin(), order.end());
  });
}

}  // namespace tensorlease::python
