// SPDX-License-Identifier: Apache-2.0
#include "catalog/catalog_state.hpp"

#include <algorithm>

#include "tensorlease/ipc/domain_state.hpp"

namespace tensorlease::detail {

namespace {

constexpr std::size_t names_to_remember = 16;

// Unlike a `Storage` of a control storage, this takes no lock when it ends.
struct ScopedHold {
  ScopedHold(const Context& holder, Hold taken) noexcept : context(holder), hold(taken) {}
  ~ScopedHold() {
    if (hold.word != nullptr) release_after_wait(context, hold);
  }
  ScopedHold(const ScopedHold&) = delete;
  ScopedHold& operator=(const ScopedHold&) = delete;

  const Context& context;
  const Hold hold;
};

std::optional<Catalog::Entry> read_latest(Member& member, const Context& context, const Log& log,
                                          std::uint64_t newer_than) {
  // A read fails only if that version has just been replaced or removed.
  for (Retries retries(context);; retries.count()) {
    const std::optional<std::uint64_t> number = log.next(0);
    if (!number || log.version_of(*number) <= newer_than) return std::nullopt;
    if (std::optional<Message> message = log.read(member, context, *number)) {
      return Catalog::Entry{log.version_of(*number), *std::move(message)};
    }
  }
}

}  // namespace

CatalogState::CatalogState(const Domain& domain)
    : domain_(domain), member_(DomainState::of(domain).member()) {
  recent_.reserve(names_to_remember);
}

std::unique_ptr<TopicState> CatalogState::find(const Context& context, std::string_view name) {
  if (std::unique_ptr<TopicState> known = reopen(context, name)) return known;
  std::optional<OpenObject> object = find_object(member_, context, ObjectKind::entry, name);
  return object ? remember(name, *std::move(object)) : nullptr;
}

std::unique_ptr<TopicState> CatalogState::open(const Context& context, std::string_view name) {
  if (std::unique_ptr<TopicState> known = reopen(context, name)) return known;
  const LogShape shape{.policy = TopicPolicy::latest, .cells = Log::cells_for_latest};
  return remember(name, open_object(member_, context, ObjectKind::entry, name,
                                    Log::recipe(context.region, shape)));
}

std::optional<Catalog::Entry> CatalogState::read(const Context& context, std::string_view name,
                                                 std::uint64_t newer_than) {
  if (const std::optional<Place> place = recall(name)) {
    const std::optional<std::uint64_t> number = latest_in(*place);
    if (number && place->first_version + *number <= newer_than) return std::nullopt;
    if (const ScopedHold control(context, hold_control(context, *place));
        control.hold.word != nullptr) {
      return read_latest(member_, context, Log(context.region, place->object), newer_than);
    }
  }
  const std::unique_ptr<TopicState> entry = find(context, name);
  return entry ? read_latest(member_, context, entry->log(), newer_than) : std::nullopt;
}

std::uint64_t CatalogState::version(const Context& context, std::string_view name) {
  if (const std::optional<Place> place = recall(name)) {
    if (const auto number = latest_in(*place)) return place->first_version + *number;
  }
  const std::unique_ptr<TopicState> entry = find(context, name);
  return entry ? entry->log().version() : 0;
}

// The named object may be another's by now. The generation is read last, and vouches for what came
// before.
std::optional<std::uint64_t> CatalogState::latest_in(const Place& place) const noexcept {
  const Region& region = member_.region();
  const std::uint64_t head = region.objects[place.object].floor.load() - place.first_serial;
  const std::uint64_t tail = Log(region, place.object).body().tail.load();
  if (head >= tail || generation_of(region, place.control.slot) != place.control.generation) {
    return std::nullopt;
  }
  return tail - 1;
}

Hold CatalogState::hold_control(const Context& context, const Place& place) const {
  for (Retries retries(context);; retries.count()) {
    const std::optional<std::uint64_t> number = latest_in(place);
    if (!number) return {};
    const HoldWord message(HoldWord::Kind::message, place.object, place.first_serial + *number);
    if (const Hold hold = copy_hold(context, place.control.slot, message); hold.word) return hold;
  }
}

std::unique_ptr<TopicState> CatalogState::reopen(const Context& context, std::string_view name) {
  const std::optional<Place> place = recall(name);
  if (!place) return nullptr;
  const Hold hold = hold_control(context, *place);
  if (hold.word == nullptr) return nullptr;
  return std::make_unique<TopicState>(member_, OpenObject{place->object, member_.adopt(hold)});
}

std::optional<CatalogState::Place> CatalogState::recall(std::string_view name) {
  const ForkGate gate;
  const auto known = std::ranges::find(recent_, name, &Remembered::name);
  if (known == recent_.end()) return std::nullopt;
  std::rotate(recent_.begin(), known, known + 1);
  return recent_.front().place;
}

std::unique_ptr<TopicState> CatalogState::remember(std::string_view name, OpenObject object) {
  const LogBody& body = Log(member_.region(), object.id).body();
  const Place place{object.id, object.control.id(), body.first_serial, body.first_version};
  {
    const ForkGate gate;
    std::erase_if(recent_, [name](const Remembered& known) { return known.name == name; });
    if (recent_.size() == names_to_remember) recent_.pop_back();
    recent_.insert(recent_.begin(), {std::string(name), place});
  }
  return std::make_unique<TopicState>(member_, std::move(object));
}

}  // namespace tensorlease::detail
