// SPDX-License-Identifier: Apache-2.0
// Finds and reads the logs of catalog entries, and defines their `ChannelKind`.
#include "catalog/catalog_state.hpp"

#include <algorithm>

#include "tensorlease/core/cleanup.hpp"
#include "tensorlease/ipc/domain_state.hpp"

namespace tensorlease::detail {

namespace {

constexpr std::size_t max_recent_names = 16;

std::optional<Catalog::Entry> read_latest(Member& member, const Context& context, const Log& log,
                                          std::uint64_t newer_than) {
  // A read fails only if the version that it wanted has just been replaced or removed.
  for (RetryDeadline retries(context);; retries.check()) {
    const std::optional<std::uint64_t> number = log.next(0);
    if (!number || log.version_of(*number) <= newer_than) return std::nullopt;
    if (std::optional<Message> message = log.read(member, context, *number)) {
      return Catalog::Entry{log.version_of(*number), *std::move(message)};
    }
  }
}

// A log without a message is only a name that someone waits for, so it is not listed.
std::optional<EntryStats> read_stats(const Region& region, std::uint32_t object_id) {
  const std::uint64_t version = Log(region, object_id).version();
  return version == 0 ? std::nullopt : std::optional(EntryStats{{}, version});
}

}  // namespace

constinit const ChannelKind<EntryStats> catalog_entry_kind{.id = ObjectKind{4},
                                                           .noun = "catalog entry",
                                                           .list = &Stats::catalog,
                                                           .repair = Log::repair,
                                                           .read_stats = read_stats};

CatalogState::CatalogState(const Domain& domain)
    : domain_(domain), member_(DomainState::of(domain).member()) {
  recent_.reserve(max_recent_names);
}

std::unique_ptr<TopicState> CatalogState::find(const Context& context, std::string_view name) {
  if (std::unique_ptr<TopicState> known = reopen(context, name)) return known;
  std::optional<OpenObject> object = find_object(member_, context, catalog_entry_kind.id, name);
  return object ? add_recent(name, *std::move(object)) : nullptr;
}

std::unique_ptr<TopicState> CatalogState::open(const Context& context, std::string_view name) {
  if (std::unique_ptr<TopicState> known = reopen(context, name)) return known;
  const LogConfig config{.policy = TopicPolicy::latest, .cells = Log::cells_for_latest};
  return add_recent(name, open_object(member_, context, catalog_entry_kind.id, name,
                                      Log::spec(context.region, config)));
}

std::optional<Catalog::Entry> CatalogState::read(const Context& context, std::string_view name,
                                                 std::uint64_t newer_than) {
  if (const std::optional<LogLocation> location = find_recent(name)) {
    const std::optional<std::uint64_t> number = latest_number_at(*location);
    if (number && location->first_version + *number <= newer_than) return std::nullopt;
    if (const Hold hold = hold_control_storage(context, *location); hold.word) {
      // Unlike a `Storage` of the control storage, a bare hold takes no lock when it is released.
      const Finally release([&] { release_after_wait(context, hold); });
      return read_latest(member_, context, Log(context.region, location->object_id), newer_than);
    }
  }
  const std::unique_ptr<TopicState> entry = find(context, name);
  return entry ? read_latest(member_, context, entry->log(), newer_than) : std::nullopt;
}

std::uint64_t CatalogState::version(const Context& context, std::string_view name) {
  if (const std::optional<LogLocation> location = find_recent(name)) {
    if (const auto number = latest_number_at(*location)) return location->first_version + *number;
  }
  const std::unique_ptr<TopicState> entry = find(context, name);
  return entry ? entry->log().version() : 0;
}

// The named object's record may have been reused by now. The control storage's generation is read
// last, so if the generation is unchanged, the values read before it were this log's.
std::optional<std::uint64_t> CatalogState::latest_number_at(
    const LogLocation& location) const noexcept {
  const Region& region = member_.region();
  const std::uint64_t head =
      region.objects[location.object_id].floor.load() - location.first_serial;
  const std::uint64_t tail = Log(region, location.object_id).body().tail.load();
  if (head >= tail ||
      generation_of(region, location.control_storage.slot) != location.control_storage.generation) {
    return std::nullopt;
  }
  return tail - 1;
}

Hold CatalogState::hold_control_storage(const Context& context, const LogLocation& location) const {
  for (RetryDeadline retries(context);; retries.check()) {
    const std::optional<std::uint64_t> number = latest_number_at(location);
    if (!number) return {};
    const HoldWord message(HoldWord::Kind::message, location.object_id,
                           location.first_serial + *number);
    if (const Hold hold = copy_hold(context, location.control_storage.slot, message); hold.word)
      return hold;
  }
}

std::unique_ptr<TopicState> CatalogState::reopen(const Context& context, std::string_view name) {
  const std::optional<LogLocation> location = find_recent(name);
  if (!location) return nullptr;
  const Hold hold = hold_control_storage(context, *location);
  if (hold.word == nullptr) return nullptr;
  return std::make_unique<TopicState>(member_,
                                      OpenObject{location->object_id, member_.adopt(hold)});
}

std::optional<CatalogState::LogLocation> CatalogState::find_recent(std::string_view name) {
  const ForkGate gate;
  const auto known = std::ranges::find(recent_, name, &RecentName::name);
  if (known == recent_.end()) return std::nullopt;
  std::rotate(recent_.begin(), known, known + 1);
  return recent_.front().location;
}

std::unique_ptr<TopicState> CatalogState::add_recent(std::string_view name, OpenObject object) {
  const LogBody& body = Log(member_.region(), object.id).body();
  const LogLocation location{object.id, object.control.id(), body.first_serial, body.first_version};
  {
    const ForkGate gate;
    std::erase_if(recent_, [name](const RecentName& known) { return known.name == name; });
    if (recent_.size() == max_recent_names) recent_.pop_back();
    recent_.insert(recent_.begin(), {std::string(name), location});
  }
  return std::make_unique<TopicState>(member_, std::move(object));
}

}  // namespace tensorlease::detail
