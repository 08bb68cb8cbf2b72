// SPDX-License-Identifier: Apache-2.0
// The handle cache: other processes' blocks, each opened once.
#pragma once

#include <memory>
#include <optional>
#include <utility>

#include "memory/blocks.hpp"
#include "memory/cache.hpp"

namespace tensorlease::detail {

class Imports;

/// An open block. It holds the block's record, so that the exporter waits for it to close.
class Import {
 public:
  Import(DomainState& domain, const Gpu& gpu, const BlockRef& block) noexcept
      : domain_(domain), gpu_(gpu), block_(block) {}
  ~Import();
  Import(const Import&) = delete;
  Import& operator=(const Import&) = delete;

  [[nodiscard]] CUdeviceptr base() const noexcept { return range_ ? range_->base() : opened_; }

 private:
  friend class Imports;

  void hold_record();
  void map_deposit();
  void map_chunks();
  [[nodiscard]] bool is_unwanted() const noexcept;

  DomainState& domain_;
  const Gpu& gpu_;
  BlockRef block_;
  Hold hold_;
  CUdeviceptr opened_ = 0;
  std::optional<VmmRange> range_;
};

/// Thread-safe.
class Imports {
 public:
  explicit Imports(DomainState& domain) noexcept : domain_(domain) {}

  /// The caller must hold a storage in the block. Throws `ProducerGone`.
  std::shared_ptr<Import> open(const Gpu& gpu, const BlockRef& block);
  void evict(bool all_idle);
  [[nodiscard]] bool is_changing() { return cache_.is_changing(); }

 private:
  void open_handle(Import& import);

  DomainState& domain_;
  // An exporter's word and a block's number are never reused, unlike addresses and pids.
  Cache<std::pair<std::uint64_t, std::uint32_t>, Import> cache_;
};

}  // namespace tensorlease::detail
