// SPDX-License-Identifier: Apache-2.0
// Keepers: the queues, topics, catalog entries and scopes, which hold storages on no member's
// behalf.
//
// A member that has one open holds its anchor, an ordinary storage. So a keeper passes to a forked
// child, and ends with its last member however that goes, by the rules of any storage. Ending it
// raises its floor, which makes all its holds stale at once.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>

#include "member.hpp"
#include "transaction.hpp"

namespace tensorlease::detail {

inline constexpr std::uint32_t domain_scope = 0;

struct OpenKeeper {
  std::uint32_t id = 0;
  Storage anchor;
};

/// How to make a keeper that does not exist yet.
struct KeeperRecipe {
  std::uint64_t anchor_size = 0;
  bool permanent = false;
  /// Fills in the anchor's bytes before any other member can see them.
  std::function<void(std::byte* anchor)> format_anchor;
  /// Fills in the keeper's body, under the cold lock.
  std::function<void(std::uint32_t keeper, std::uint64_t anchor_offset)> format_body;
};

// These three throw `InvalidArgument` for an empty or overlong name.
std::optional<OpenKeeper> find_keeper(Member& member, const Context& context, KeeperKind kind,
                                      std::string_view name);
OpenKeeper open_keeper(Member& member, const Context& context, KeeperKind kind,
                       std::string_view name, const KeeperRecipe& recipe);
/// Frees the name now, and lets the keeper end with its last member.
bool remove_keeper(Member& member, KeeperKind kind, std::string_view name);

/// Whether a keeper seems to have that name, without the cold lock.
bool may_have_keeper(const Region& region, KeeperKind kind, std::string_view name) noexcept;

/// The keeper whose anchor this is.
std::uint32_t keeper_of(const Storage& anchor) noexcept;

/// Makes a new storage, which only this process knows, last as long as a keeper that it has open.
void attach_to_keeper(Transaction& transaction, const Storage& storage, std::uint32_t id) noexcept;

// For the registry.
void format_keepers(Transaction& transaction);
/// Commits the transaction.
void end_keeper(Transaction& transaction, std::uint32_t id) noexcept;

}  // namespace tensorlease::detail
