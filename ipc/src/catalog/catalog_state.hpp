// SPDX-License-Identifier: Apache-2.0
// The state behind a `Catalog` handle.
//
// Each name in the catalog is a log that keeps its latest message. The log lasts while it has a
// message or a member has it open. So removing an entry only empties the log, and a member can wait
// for a name before the name is published.
//
// A member has a log open only during a call. Between calls the member remembers where the log was,
// which keeps nothing alive, so a removed entry's name is free at once. The latest message holds
// the log's control storage, and a call opens the log again by copying that hold, as a reader
// copies any other hold.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensorlease/catalog.hpp"
#include "tensorlease/domain.hpp"
#include "topic/topic_state.hpp"

namespace tensorlease::detail {

/// Finds the log of a name, and remembers where the last few logs are. This class is thread-safe.
class CatalogState {
 public:
  explicit CatalogState(const Domain& domain);

  [[nodiscard]] Member& member() const noexcept { return member_; }
  /// Returns null if the name has no log, and may return null if the log is empty.
  std::unique_ptr<TopicState> find(const Context& context, std::string_view name);
  std::unique_ptr<TopicState> open(const Context& context, std::string_view name);

  // Returns the entry, if it exists with a version above `newer_than`. This call and `version` take
  // no lock between processes if the name is remembered and has an entry.
  std::optional<Catalog::Entry> read(const Context& context, std::string_view name,
                                     std::uint64_t newer_than);
  /// Returns the entry's version, or 0 if there is no entry.
  std::uint64_t version(const Context& context, std::string_view name);

 private:
  /// Where a log was. The log is still there if its control storage has the same generation.
  struct LogLocation {
    std::uint32_t object_id;
    StorageId control_storage;
    std::uint64_t first_serial;
    std::uint64_t first_version;
  };
  struct RecentName {
    std::string name;
    LogLocation location;
  };

  std::optional<LogLocation> find_recent(std::string_view name);
  std::unique_ptr<TopicState> add_recent(std::string_view name, OpenObject object);
  /// Returns the number of the latest message, or nothing if the log is empty or has ended.
  [[nodiscard]] std::optional<std::uint64_t> latest_number_at(
      const LogLocation& location) const noexcept;
  /// Returns a hold on the log's control storage, or a null hold if the log is empty or has ended.
  [[nodiscard]] Hold hold_control_storage(const Context& context,
                                          const LogLocation& location) const;
  std::unique_ptr<TopicState> reopen(const Context& context, std::string_view name);

  Domain domain_;
  Member& member_;
  std::vector<RecentName> recent_;  // The latest name comes first. The fork gate guards the list.
};

}  // namespace tensorlease::detail
