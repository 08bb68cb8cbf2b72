// SPDX-License-Identifier: Apache-2.0
// Named objects: the queues, topics, catalog entries and scopes, which hold storages on no member's
// behalf.
//
// A member that has one open holds its control storage, an ordinary storage. So a named object
// passes to a forked child, and ends with its last member however that goes, by the rules of any
// storage. Ending it raises its floor, which makes all its holds stale at once.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>

#include "tensorlease/core/member.hpp"
#include "tensorlease/core/transaction.hpp"

namespace tensorlease::detail {

inline constexpr std::uint32_t domain_scope = 0;

struct OpenObject {
  std::uint32_t id = 0;
  Storage control;
};

/// How to make a named object that does not exist yet.
struct ObjectSpec {
  std::uint64_t control_size = 0;
  bool permanent = false;
  /// Fills in the control storage's bytes before any other member can see them.
  std::function<void(std::byte* control)> format_control;
  /// Fills in the named object's body, under the cold lock.
  std::function<void(std::uint32_t object, std::uint64_t control_offset)> format_body;
};

// These three throw `InvalidArgument` for an empty or overlong name.
std::optional<OpenObject> find_object(Member& member, const Context& context, ObjectKind kind,
                                      std::string_view name);
OpenObject open_object(Member& member, const Context& context, ObjectKind kind,
                       std::string_view name, const ObjectSpec& recipe);
/// Frees the name now, and lets the named object end with its last member.
bool remove_object(Member& member, ObjectKind kind, std::string_view name);

/// Whether a named object seems to have that name, without the cold lock.
bool may_have_object(const Region& region, ObjectKind kind, std::string_view name) noexcept;

/// The named object whose control storage this is.
std::uint32_t object_of(const Storage& control) noexcept;

/// Makes a new storage, which only this process knows, last as long as a named object that it has
/// open.
void attach_to_object(Transaction& transaction, const Storage& storage, std::uint32_t id) noexcept;

// For the registry.
void format_objects(Transaction& transaction);
/// Commits the transaction.
void end_object(Transaction& transaction, std::uint32_t id) noexcept;

}  // namespace tensorlease::detail
