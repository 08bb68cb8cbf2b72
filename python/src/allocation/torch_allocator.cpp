// SPDX-License-Identifier: Apache-2.0
// Putting an allocator of ours in front of torch's CPU allocator, without linking libtorch.
//
// Torch's allocator is an object with no fields but its table of virtual functions. Ours has a copy
// of that table, in which two functions are replaced. The copy keeps the functions that later
// versions of torch add at the end.
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstdint>

#include "allocation/allocation.hpp"
#include "allocation/torch_layouts.hpp"

namespace tensorlease::python {

namespace {

using namespace c10;

// The two words before the table serve `dynamic_cast`.
constexpr std::size_t prefix_words = 2;
constexpr std::size_t copied_slots = 16;

constexpr std::int8_t cpu_type = 0;
constexpr std::int8_t no_index = -1;

// These are set before torch is given `hook`, and never change.
constinit Allocator* stock = nullptr;
constinit Deleter stock_deleter = nullptr;
constinit std::array<void*, prefix_words + copied_slots> table{};
constinit Allocator hook{&table[prefix_words]};

DataPtr allocate_with_stock(std::size_t size) {
  return reinterpret_cast<Allocate>(stock->functions[allocate_slot])(stock, size);
}

// Torch's `raw_deallocate` passes every address to one deleter, whoever has allocated it.
void free_any(void* data) {
  if (!PrivateBlock::remove(data) && !free_reusable(data)) stock_deleter(data);
}

DataPtr allocate(Allocator* /*self*/, std::size_t size) {
  void* data = allocate_in_scope(size, PrivateBlock::Owner::passive);
  if (data == nullptr) data = allocate_reusably(size);
  return data == nullptr ? allocate_with_stock(size)
                         : DataPtr{data, free_any, data, cpu_type, no_index};
}

Deleter raw_deleter(const Allocator* /*self*/) { return free_any; }

// A sample shows whether the two functions that are replaced do what ours will.
bool behaves_as_expected() {
  using RawDeleter = Deleter (*)(const Allocator*);
  stock_deleter = reinterpret_cast<RawDeleter>(stock->functions[raw_deleter_slot])(stock);
  const DataPtr sample = allocate_with_stock(1);
  if (stock_deleter == nullptr || sample.deleter != stock_deleter) return false;
  stock_deleter(sample.context);
  return sample.data == sample.context && sample.device_type == cpu_type &&
         sample.device_index == no_index;
}

bool install() noexcept {
  void* library = dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return false;
  using Get = Allocator* (*)();
  using Set = void (*)(Allocator*, std::uint8_t priority);
  const auto get = reinterpret_cast<Get>(dlsym(library, "_ZN3c1015GetCPUAllocatorEv"));
  const auto get_default =
      reinterpret_cast<Get>(dlsym(library, "_ZN3c1022GetDefaultCPUAllocatorEv"));
  const auto set =
      reinterpret_cast<Set>(dlsym(library, "_ZN3c1015SetCPUAllocatorEPNS_9AllocatorEh"));
  const void* is_simple = dlsym(library, is_simple_symbol);
  if (get == nullptr || get_default == nullptr || set == nullptr || get() != get_default()) {
    return false;
  }
  stock = get();
  if (stock->functions[is_simple_slot] != is_simple || !behaves_as_expected()) return false;
  std::copy_n(stock->functions - prefix_words, table.size(), table.begin());
  table[prefix_words + allocate_slot] = reinterpret_cast<void*>(allocate);
  table[prefix_words + raw_deleter_slot] = reinterpret_cast<void*>(raw_deleter);
  // The lowest priority lets the program replace this allocator as it could replace torch's.
  set(&hook, 0);
  return get() == &hook;
}

}  // namespace

bool hook_torch_allocator() noexcept {
  static const bool is_hooked = install();
  return is_hooked;
}

}  // namespace tensorlease::python
