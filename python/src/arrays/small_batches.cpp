// SPDX-License-Identifier: Apache-2.0
// Stacks small tensors, alone or as the fields of dicts and tuples.
#include "arrays/small_batches.hpp"

#include <cstring>

#include "gil.hpp"

namespace tensorlease::python {

namespace {

// Stacks `field(0)` to `field(count - 1)`, or returns None. `field` may return a null object.
template <typename Field>
nb::object stack_field(const Domain& domain, std::size_t count, Field field) {
  const nb::object first = count == 0 ? nb::object() : field(0);
  if (!first.is_valid() || library_of(first) != Library::torch) return nb::none();
  const std::optional<Elements> model = plain_torch_elements(first);
  if (!model || model->device || model->empty() || model->shape.size() == Tensor::max_ndim ||
      !model->is_row_major()) {
    return nb::none();
  }
  const auto size = static_cast<std::size_t>(model->span());
  if (should_release_gil(size) || should_release_gil(size * count)) return nb::none();

  DimList shape = model->shape;
  shape.insert(shape.begin(), static_cast<std::int64_t>(count));
  Tensor batch = may_wait([&] { return domain.empty(dims(shape), model->dtype); });
  // Python code can run during a wait, so each sample is checked just before it is copied.
  auto* target = static_cast<std::byte*>(batch.data());
  for (std::size_t index = 0; index < count; ++index) {
    const nb::object sample = field(index);
    const bool is_tensor = sample.is_valid() && sample.type().is(first.type());
    const std::byte* source = is_tensor ? torch_data_if_like(sample, *model) : nullptr;
    if (source == nullptr) return nb::none();
    std::memcpy(target + (index * size), source, size);
  }
  return make_array(std::move(batch), Library::torch);
}

bool is_torch_tensor(nb::handle object) { return library_of(object) == Library::torch; }

nb::object stack_dicts(const Domain& domain, const nb::tuple& samples) {
  auto batch = nb::steal<nb::dict>(checked(PyDict_Copy(samples[0].ptr())).release());
  for (const auto [key, value] : batch) {
    if (!PyUnicode_CheckExact(key.ptr()) || !is_torch_tensor(value)) return nb::none();
  }
  for (const nb::handle key : batch.keys()) {
    const nb::object stacked = stack_field(domain, samples.size(), [&](std::size_t index) {
      return dict_item(samples[index].ptr(), key);
    });
    if (stacked.is_none()) return nb::none();
    batch[key] = stacked;
  }
  return batch;
}

// Torch turns tuples into a list.
nb::object stack_tuples(const Domain& domain, const nb::tuple& samples) {
  const auto first = nb::borrow<nb::tuple>(samples[0]);
  for (const nb::handle sample : samples) {
    if (nb::len(sample) != first.size()) return nb::none();
  }
  for (const nb::handle value : first) {
    if (!is_torch_tensor(value)) return nb::none();
  }
  nb::list batch;
  for (std::size_t field = 0; field < first.size(); ++field) {
    const nb::object stacked = stack_field(domain, samples.size(), [&](std::size_t index) {
      return nb::borrow(PyTuple_GetItem(samples[index].ptr(), static_cast<Py_ssize_t>(field)));
    });
    if (stacked.is_none()) return nb::none();
    batch.append(stacked);
  }
  return batch;
}

// Returns a tuple of the items, which no other code can change. It is empty for any other type.
nb::tuple items_of(nb::handle samples) {
  if (!PyList_CheckExact(samples.ptr()) && !PyTuple_CheckExact(samples.ptr()))
    return nb::make_tuple();
  return nb::steal<nb::tuple>(checked(PySequence_Tuple(samples.ptr())).release());
}

nb::object stack_flat_samples(const Domain& domain, const nb::tuple& samples) {
  if (samples.size() == 0) return nb::none();
  PyTypeObject* type = Py_TYPE(samples[0].ptr());
  if (type != &PyDict_Type && type != &PyTuple_Type) return nb::none();
  for (const nb::handle sample : samples) {
    if (Py_TYPE(sample.ptr()) != type) return nb::none();
  }
  return (type == &PyDict_Type ? stack_dicts : stack_tuples)(domain, samples);
}

}  // namespace

nb::object stack_small(const Domain& domain, nb::handle samples) {
  const nb::tuple all = items_of(samples);
  return stack_field(domain, all.size(),
                     [&](std::size_t index) { return nb::borrow(all[index].ptr()); });
}

nb::object collate_small(const Domain& domain, nb::handle collate, nb::handle rules,
                         nb::handle known_rules, nb::handle samples) {
  if (rules.equal(known_rules)) {
    nb::object batch = stack_flat_samples(domain, items_of(samples));
    if (!batch.is_none()) return batch;
  }
  return collate(samples);
}

}  // namespace tensorlease::python
