// SPDX-License-Identifier: Apache-2.0
// Reads a loaded library's relocations, and writes to its relocated data.
#include "cuda/redirection.hpp"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <span>

namespace tensorlease::python {

namespace {

const link_map* map_of(void* library) noexcept {
  link_map* map = nullptr;
  return dlinfo(library, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0 ? map : nullptr;
}

// Returns whether the loader has made a page of the library read-only after relocating it.
bool is_sealed(const link_map& map, std::uintptr_t page, std::uintptr_t page_size) noexcept {
  struct Search {
    std::uintptr_t base;
    std::uintptr_t begin = 0;
    std::uintptr_t end = 0;
  } search{map.l_addr};
  const auto visit = [](dl_phdr_info* info, std::size_t /*size*/, void* state) {
    auto& found = *static_cast<Search*>(state);
    for (const Elf64_Phdr& header : std::span(info->dlpi_phdr, info->dlpi_phnum)) {
      if (info->dlpi_addr != found.base || header.p_type != PT_GNU_RELRO) continue;
      found.begin = found.base + header.p_vaddr;
      found.end = found.begin + header.p_memsz;
    }
    return 0;
  };
  dl_iterate_phdr(visit, &search);
  return page + page_size > search.begin && page + page_size <= search.end;
}

}  // namespace

void** find_import(void* library, std::string_view name) noexcept {
  const link_map* map = map_of(library);
  if (map == nullptr) return nullptr;
  // Glibc has turned the addresses in the dynamic section into absolute ones.
  const auto value_of = [map](Elf64_Sxword tag) -> std::uintptr_t {
    const Elf64_Dyn* entry = map->l_ld;
    while (entry->d_tag != DT_NULL && entry->d_tag != tag) ++entry;
    return entry->d_un.d_val;
  };
  if (value_of(DT_PLTREL) != DT_RELA || value_of(DT_JMPREL) < map->l_addr) return nullptr;
  const auto* symbols = reinterpret_cast<const Elf64_Sym*>(value_of(DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(value_of(DT_STRTAB));
  const std::span relocations(reinterpret_cast<const Elf64_Rela*>(value_of(DT_JMPREL)),
                              value_of(DT_PLTRELSZ) / sizeof(Elf64_Rela));
  for (const Elf64_Rela& relocation : relocations) {
    if (name == names + symbols[ELF64_R_SYM(relocation.r_info)].st_name) {
      return reinterpret_cast<void**>(map->l_addr + relocation.r_offset);
    }
  }
  return nullptr;
}

bool redirect(void* library, void* const* entry, void* function) noexcept {
  const link_map* map = map_of(library);
  if (map == nullptr) return false;
  const auto page_size = static_cast<std::uintptr_t>(getpagesize());
  const std::uintptr_t page = reinterpret_cast<std::uintptr_t>(entry) / page_size * page_size;
  void* const start = reinterpret_cast<void*>(page);
  if (mprotect(start, page_size, PROT_READ | PROT_WRITE) != 0) return false;
  std::atomic_ref(*const_cast<void**>(entry)).store(function);
  if (is_sealed(*map, page, page_size)) mprotect(start, page_size, PROT_READ);
  return true;
}

}  // namespace tensorlease::python
