// SPDX-License-Identifier: Apache-2.0
// Finding the array that `torch.from_numpy` made a storage over. Torch has no call for that.
//
// Such a storage has its data, a deleter and the deleter's context in three consecutive words. The
// context has the data again, and then a `std::function` that has captured the array. A sample
// shows whether this torch is laid out so. If it is not, no array is ever found.
#include <dlfcn.h>

#include "arrays/arrays.hpp"

namespace tensorlease::python {

namespace {

using Words = void* const*;

// These are positions in a `StorageImpl`, and in the context.
constexpr int data_word = 2;
constexpr int deleter_word = 3;
constexpr int context_word = 4;
constexpr int array_word = 1;
constexpr int invoker_word = 4;

bool is_code(const void* address) noexcept {
  Dl_info info;
  return dladdr(address, &info) != 0;
}

// The two functions by which the storages of `from_numpy` are recognised.
struct FromNumpyLayout {
  FromNumpyLayout() {
    const nb::object sample = callbacks::sample_from_numpy();
    if (sample.is_none()) return;
    const nb::object array = sample[0];
    const nb::object storage = sample[1];
    const auto* words = static_cast<Words>(PyLong_AsVoidPtr(storage.attr("_cdata").ptr()));
    const void* data = PyLong_AsVoidPtr(storage.attr("data_ptr")().ptr());
    if (words[data_word] != data || !is_code(words[deleter_word])) return;
    const auto* context = static_cast<Words>(words[context_word]);
    if (context == nullptr || context[0] != data || context[array_word] != array.ptr()) return;
    deleter = words[deleter_word];
    invoker = context[invoker_word];
  }

  const void* deleter = nullptr;
  const void* invoker = nullptr;
};

}  // namespace

nb::object ndarray_under(const void* storage_implementation) {
  const auto& layout = load_once<FromNumpyLayout>();
  const auto* words = static_cast<Words>(storage_implementation);
  if (layout.deleter == nullptr || words[deleter_word] != layout.deleter) return nb::none();
  const auto* context = static_cast<Words>(words[context_word]);
  if (context[invoker_word] != layout.invoker) return nb::none();
  return nb::borrow(static_cast<PyObject*>(context[array_word]));
}

}  // namespace tensorlease::python
