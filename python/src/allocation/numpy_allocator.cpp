// SPDX-License-Identifier: Apache-2.0
// Putting an allocator of ours in front of numpy's, through the memory handlers of NEP 49.
#include <algorithm>
#include <array>
#include <cstring>

#include "allocation/allocation.hpp"
#include "arrays/numpy.hpp"

namespace tensorlease::python {

namespace {

// The layout of version 1 of `PyDataMem_Handler`.
struct Handler {
  std::array<char, 127> name;
  std::uint8_t version;
  void* context;
  void* (*allocate)(void* context, std::size_t size);
  void* (*allocate_zeros)(void* context, std::size_t count, std::size_t item_size);
  void* (*reallocate)(void* context, void* data, std::size_t size);
  void (*free)(void* context, void* data, std::size_t size);
};

constexpr const char* capsule_name = "mem_handler";
// Numpy computes `f() * 2` in place if the result of `f` owns its bytes and has no other reference.
constexpr auto owner = PrivateBlock::Owner::overwriting;

// This is numpy's default handler. It is set before numpy is given `hook`, and never changes.
constinit const Handler* stock = nullptr;

void* allocate(void* /*context*/, std::size_t size) {
  void* data = allocate_in_scope(size, owner);
  return data != nullptr ? data : stock->allocate(stock->context, size);
}

void* allocate_zeros(void* /*context*/, std::size_t count, std::size_t item_size) {
  std::size_t size = 0;
  void* data = __builtin_mul_overflow(count, item_size, &size)
                   ? nullptr
                   : allocate_in_scope(size, owner, true);
  if (data == nullptr) return stock->allocate_zeros(stock->context, count, item_size);
  return std::memset(data, 0, size);
}

// An array that is resized moves to numpy's allocator, which can resize it again without a copy.
void* reallocate(void* /*context*/, void* data, std::size_t size) {
  const auto block = PrivateBlock::find(data);
  if (!block) return stock->reallocate(stock->context, data, size);
  void* moved = stock->reallocate(stock->context, nullptr, size);
  if (moved == nullptr) return nullptr;
  std::memcpy(moved, data, std::min(size, block->storage().size()));
  PrivateBlock::remove(data);
  return moved;
}

void free_any(void* /*context*/, void* data, std::size_t size) {
  if (!PrivateBlock::remove(data)) stock->free(stock->context, data, size);
}

constinit Handler hook{{"tensorlease"}, 1, nullptr, allocate, allocate_zeros, reallocate, free_any};

// The entries of numpy's table of C functions that deal with handlers. Numpy 1.22 has added them.
struct HandlerApi {
  HandlerApi() {
    void** table = numpy_function_table();
    constexpr unsigned first_with_handlers = 0xf;
    if (reinterpret_cast<unsigned (*)()>(table[211])() < first_with_handlers) return;
    set = reinterpret_cast<decltype(set)>(table[304]);
    get = reinterpret_cast<decltype(get)>(table[305]);
    stock_capsule = *static_cast<PyObject**>(table[306]);
    stock = static_cast<const Handler*>(PyCapsule_GetPointer(stock_capsule, capsule_name));
    if (stock == nullptr) throw nb::python_error();
    hook_capsule = checked(PyCapsule_New(&hook, capsule_name, nullptr));
  }

  PyObject* (*set)(PyObject* capsule) = nullptr;
  PyObject* (*get)() = nullptr;
  PyObject* stock_capsule = nullptr;
  nb::object hook_capsule;
};

}  // namespace

bool hook_numpy_allocator() {
  const auto& api = load_once<HandlerApi>();
  if (api.get == nullptr) return false;
  const nb::object current = checked(api.get());
  if (!current.is(api.stock_capsule)) return current.is(api.hook_capsule);
  checked(api.set(api.hook_capsule.ptr()));
  return true;
}

}  // namespace tensorlease::python
