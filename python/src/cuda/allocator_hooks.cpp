// SPDX-License-Identifier: Apache-2.0
// Two hooks in libc10_cuda. Torch has no call for either purpose.
//
// One wraps the allocator's virtual `allocate`. It runs outside the allocator's lock, so it may
// give torch its own memory back. The other wraps the library's calls of `cudaFree`. It runs inside
// that lock, on every path by which torch frees a block.
#include <dlfcn.h>

#include <string_view>
#include <typeinfo>

#include "allocation/torch_layouts.hpp"
#include "cuda/redirection.hpp"
#include "cuda/torch_cuda.hpp"
#include "gil.hpp"
#include "tensorlease/core/cleanup.hpp"
#include "tensorlease/cuda/internal_calls.hpp"

namespace tensorlease::python {

namespace {

using CudaFree = int (*)(void*);

// These are set before the hooks are in place, and never change.
constinit c10::Allocate stock_allocate = nullptr;
constinit CudaFree stock_free = nullptr;

c10::DataPtr allocate_or_retry(c10::Allocator* self, std::size_t size) {
  {
    const IgnoringWaits observer;
    detail::reclaim_before_allocating(size);
  }
  const std::uint64_t give_backs = detail::device_memory_give_backs();
  try {
    return stock_allocate(self, size);
  } catch (const std::exception& error) {
    if (std::string_view(typeid(error).name()) != "N3c1016OutOfMemoryErrorE") throw;
    const IgnoringWaits observer;
    // If giving back fails, torch's own error says more than ours would.
    detail::ignore_errors([] { detail::give_back_device_memory(detail::Urgency::out_of_memory); });
    // Each failure runs the program's observers and counts in its statistics.
    if (detail::device_memory_give_backs() == give_backs) throw;
  }
  return stock_allocate(self, size);
}

int free_once_closed(void* base) { return detail::take_over_free(base) ? 0 : stock_free(base); }

bool hook_allocate(void* library) noexcept {
  const auto* const* allocator = static_cast<const c10::Allocator* const*>(
      dlsym(library, "_ZN3c104cuda20CUDACachingAllocator9allocatorE"));
  if (allocator == nullptr || *allocator == nullptr) return false;
  void* const* functions = (*allocator)->functions;
  if (functions[c10::is_simple_slot] != dlsym(library, c10::is_simple_symbol)) return false;
  // An allocator that the program has plugged in belongs to another library.
  Dl_info table{};
  Dl_info own{};
  if (dladdr(functions, &table) == 0 || dladdr(allocator, &own) == 0 ||
      table.dli_fbase != own.dli_fbase)
    return false;
  stock_allocate = reinterpret_cast<c10::Allocate>(functions[c10::allocate_slot]);
  return redirect(library, functions + c10::allocate_slot,
                  reinterpret_cast<void*>(allocate_or_retry));
}

bool hook_free(void* library) noexcept {
  // The entry may still point to the loader's resolver, which would overwrite the hook. So the
  // function is looked up as the loader would look it up.
  void* function = dlsym(RTLD_DEFAULT, "cudaFree");
  if (function == nullptr) function = dlsym(library, "cudaFree");
  void** entry = find_import(library, "cudaFree");
  if (function == nullptr || entry == nullptr) return false;
  stock_free = reinterpret_cast<CudaFree>(function);
  return redirect(library, entry, reinterpret_cast<void*>(free_once_closed));
}

bool install() noexcept {
  void* library = dlopen("libc10_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return false;
  const bool retries = hook_allocate(library);
  return hook_free(library) && retries;
}

}  // namespace

bool hook_torch_cuda_allocator() noexcept {
  static const bool is_hooked = install();
  return is_hooked;
}

}  // namespace tensorlease::python
