// SPDX-License-Identifier: Apache-2.0
// Making the large arrays of torch and numpy in a domain, as private blocks. Each section names the
// file that defines it.
#pragma once

#include <cstddef>
#include <memory>

#include "tensorlease/ipc/private_block.hpp"

namespace tensorlease::python {

using detail::PrivateBlock;

// scope.cpp: which domain a thread allocates in.

/// Makes the thread that constructs it allocate in a domain. Any thread may destroy it. Of a
/// thread's scopes, the latest that still exists applies. A forked child starts with none.
class AllocationScope {
 public:
  struct Target;

  AllocationScope(const Domain& domain, PrivateBlock::Origin origin);

 private:
  std::shared_ptr<Target> target_;
};

/// Returns a new private block, or null if the caller must use its ordinary allocator: the size is
/// small, the thread has no scope, or the domain has no room. It needs no GIL.
/// `is_for_zeros` says that the ordinary allocator would leave the pages untouched until their use.
void* allocate_in_scope(std::size_t size, PrivateBlock::Owner owner,
                        bool is_for_zeros = false) noexcept;

/// Records how many bytes of large arrays a worker's batch has. They set the worker's allowance.
void note_batch_size(std::size_t bytes) noexcept;

// torch_allocator.cpp and numpy_allocator.cpp: the hooks, which call `allocate_in_scope`.

/// Hooks the CPU allocator of the whole process, once. Returns false if that allocator is not
/// torch's own, or is not laid out as expected.
bool hook_torch_allocator() noexcept;

/// Hooks numpy's allocator in the current context, which is the thread or its asyncio task. Returns
/// false if numpy is older than 1.22, or if the program has set an allocator of its own.
bool hook_numpy_allocator();

// kept_pages.cpp: the memory that is not in a domain.

/// Makes glibc keep freed pages for reuse, unless the environment configures its allocator.
void keep_freed_pages() noexcept;

/// Returns aligned memory that a later call can reuse once it is freed. Returns null if the caller
/// must use its ordinary allocator, as for a small size or before `keep_freed_pages`.
void* allocate_reusably(std::size_t size) noexcept;
/// Frees the result of `allocate_reusably`. Returns false, quickly, for any other address.
bool free_reusable(void* data) noexcept;
/// Gives back the pages that batches have stopped using. A worker calls this for each batch.
void age_kept_pages() noexcept;

/// By itself glibc maps every allocation of this size afresh, so its pages cost nothing until used.
inline constexpr std::size_t always_mapped = 32 << 20;

}  // namespace tensorlease::python
