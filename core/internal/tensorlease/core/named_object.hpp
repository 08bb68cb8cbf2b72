// SPDX-License-Identifier: Apache-2.0
// Named objects: the queues, topics, catalog entries, caches and scopes, which hold storages on no
// member's behalf.
//
// A member that has a named object open holds the object's control storage, which is an ordinary
// storage. So, by the rules of any storage, the object passes to a forked child, and ends with its
// last member whether that member leaves or dies. Each of an object's holds has a serial number,
// and counts only if that is at least the object's floor. So ending an object releases all its
// holds at once, by raising the floor.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>

#include "tensorlease/core/member.hpp"
#include "tensorlease/core/transaction.hpp"

namespace tensorlease::detail {

inline constexpr std::uint32_t domain_scope = 0;
/// A log or a cache refuses messages from this serial on. The rest are left for the queues and
/// scopes that reuse the named object's record.
inline constexpr std::uint64_t last_serial = (std::uint64_t{1} << HoldWord::serial_bits) / 8 * 7;

/// A named object that this process has open. It stays open while `control` is held.
struct OpenObject {
  std::uint32_t id = 0;
  Storage control;
};

/// Says how to make a named object that does not exist yet.
struct ObjectSpec {
  /// The size of the control storage. It may be 0 if the state fits in `ObjectRecord::body`.
  std::uint64_t control_size = 0;
  /// A permanent object lasts until it is removed, even while no member has it open.
  bool permanent = false;
  /// Fills in the control storage's bytes before any other member can see them.
  std::function<void(std::byte* control)> format_control;
  /// Fills in the named object's body, under the cold lock.
  std::function<void(std::uint32_t object, std::uint64_t control_offset)> format_body;
};

/// Opens a named object if it exists. This function, `open_object` and `remove_object` throw
/// `InvalidArgument` for an empty or overlong name.
std::optional<OpenObject> find_object(Member& member, const Context& context, ObjectKind kind,
                                      std::string_view name);
/// Opens a named object, and first creates it from `spec` if it does not exist.
OpenObject open_object(Member& member, const Context& context, ObjectKind kind,
                       std::string_view name, const ObjectSpec& spec);
/// Frees the name now, and lets the named object end with its last member. Returns false if no
/// object has the name.
bool remove_object(Member& member, ObjectKind kind, std::string_view name);

/// Returns whether a named object has that name. The result is only a hint, since this does not
/// take the cold lock.
bool may_have_object(const Region& region, ObjectKind kind, std::string_view name) noexcept;

/// Returns the id of the named object that has this control storage.
std::uint32_t object_of(const Storage& control) noexcept;

/// Makes `storage` last as long as the named object `id`. The storage must be new and known only to
/// this process, which must have the object open.
void attach_to_object(Transaction& transaction, const Storage& storage, std::uint32_t id) noexcept;

/// Creates the domain's own scope in a new file.
void format_objects(Transaction& transaction);
/// Ends a named object whose control storage has been collected, and commits the transaction.
void end_object(Transaction& transaction, std::uint32_t id) noexcept;

}  // namespace tensorlease::detail
