// SPDX-License-Identifier: Apache-2.0
// Finding the array that `torch.from_numpy` made a storage over. Torch has no call for that.
//
// The context of such a storage's deleter has the data again, and then a `std::function` that has
// captured the array. A sample shows whether this torch is laid out so. If it is not, no array is
// ever found.
#include <dlfcn.h>

#include "allocation/torch_layouts.hpp"
#include "arrays/arrays.hpp"

namespace tensorlease::python {

namespace {

using Words = void* const*;

// These are positions in the context.
constexpr int array_word = 1;
constexpr int invoker_word = 4;

bool is_code(c10::Deleter function) noexcept {
  Dl_info info;
  return dladdr(reinterpret_cast<const void*>(function), &info) != 0;
}

// The two functions by which the storages of `from_numpy` are recognised.
struct FromNumpyLayout {
  FromNumpyLayout() {
    const nb::object sample = callbacks::sample_from_numpy();
    if (sample.is_none()) return;
    const nb::object array = sample[0];
    const nb::object storage = sample[1];
    const c10::DataPtr& memory = c10::memory_of(PyLong_AsVoidPtr(storage.attr("_cdata").ptr()));
    const void* data = PyLong_AsVoidPtr(storage.attr("data_ptr")().ptr());
    if (memory.data != data || !is_code(memory.deleter)) return;
    const auto* context = static_cast<Words>(memory.context);
    if (context == nullptr || context[0] != data || context[array_word] != array.ptr()) return;
    deleter = memory.deleter;
    invoker = context[invoker_word];
  }

  c10::Deleter deleter = nullptr;
  const void* invoker = nullptr;
};

}  // namespace

nb::object ndarray_under(const void* storage_implementation) {
  const auto& layout = load_once<FromNumpyLayout>();
  const c10::DataPtr& memory = c10::memory_of(storage_implementation);
  if (layout.deleter == nullptr || memory.deleter != layout.deleter) return nb::none();
  const auto* context = static_cast<Words>(memory.context);
  if (context[invoker_word] != layout.invoker) return nb::none();
  return nb::borrow(static_cast<PyObject*>(context[array_word]));
}

}  // namespace tensorlease::python
