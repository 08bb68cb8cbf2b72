// SPDX-License-Identifier: Apache-2.0
// `PrivateBlock`, a storage that a language binding hands out in place of private memory. It is no
// part of the stable API.
#pragma once

#include <boost/core/noncopyable.hpp>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "tensorlease/domain.hpp"
#include "tensorlease/to_dlpack.hpp"

namespace tensorlease::detail {

/// A storage whose bytes only this process uses, and which behaves like memory from `malloc`.
///
/// A block is not lent, so every send treats an array in it as private. Just before a fork, the
/// block's pages are mapped copy-on-write, so that neither process sees the other's later writes.
/// A table has each block from `add` until `remove`. This class is thread-safe.
class TENSORLEASE_API PrivateBlock : boost::noncopyable {
 public:
  enum class Origin : std::uint8_t {
    worker,   ///< A loader's worker has allocated the block.
    program,  ///< The program has asked to allocate in the domain, so a send may share the block.
    message   ///< The block has arrived in a message, as a value.
  };

  /// What the object that owns a block's bytes may do without the program's asking.
  enum class Owner : std::uint8_t {
    passive,     ///< It only frees the bytes.
    overwriting  ///< It may put a result in the bytes of an array that it takes for a temporary.
  };

  /// Less than this is cheaper to copy than to keep track of.
  static constexpr std::size_t min_size = 64 << 10;

  /// Returns whether a new block of `size` bytes would leave the domain enough room for messages.
  [[nodiscard]] static bool is_affordable(const Domain& domain, std::size_t size);
  /// Returns the size of the blocks that this process has added and not removed. It leaves out
  /// those of origin `program`, and those that a fork has passed on to this process.
  [[nodiscard]] static std::size_t counted_bytes() noexcept;

  /// Makes a block of a host storage that nobody else reads or writes, and that has at least
  /// `min_size` bytes. Returns false if it is a block already, or if there are too many blocks.
  static bool add(const Storage& storage, Origin origin, Owner owner = Owner::passive);
  /// Frees the block that starts at `address`. Returns false, quickly, if there is no such block.
  static bool remove(const void* address) noexcept;
  /// Returns the block that contains `address`, or null.
  [[nodiscard]] static std::shared_ptr<PrivateBlock> find(const void* address) noexcept;

  PrivateBlock(Storage storage, Origin origin, Owner owner);
  ~PrivateBlock();

  [[nodiscard]] const Storage& storage() const noexcept { return storage_; }
  [[nodiscard]] std::byte* data() const noexcept { return data_; }
  [[nodiscard]] Origin origin() const noexcept { return origin_; }
  /// Returns whether the block is still private, and has not been through a fork. After a fork,
  /// other processes would not see the bytes that are at `data`.
  [[nodiscard]] bool is_sendable() const noexcept;
  /// Returns whether the block has been removed while it was sendable, so that its storage may go
  /// to another process for good.
  [[nodiscard]] bool is_abandoned() const noexcept;
  /// Returns whether only its owner keeps `share` from lending the block.
  [[nodiscard]] bool needs_passive_owner() const noexcept;

  void note_passive_owner() noexcept;
  /// Lends the block, if it is sendable, of origin `program`, and has a passive owner. The block is
  /// then like any other shared storage.
  void share();

 private:
  friend class PrivateBlockTable;

  void map_privately() noexcept;
  [[nodiscard]] bool map_shared() const noexcept;

  Storage storage_;
  std::byte* data_;
  Origin origin_;
  // The fork gate guards the fields below.
  Owner owner_;
  bool is_counted_;
  bool is_forked_ = false;
  bool is_removed_ = false;
  std::optional<LentTensor> lent_;
};

}  // namespace tensorlease::detail
