// SPDX-License-Identifier: Apache-2.0
// The layout of a loader's record, and the code that writes and reads it.
#include "tensorlease/ipc/loader_record.hpp"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <charconv>

#include "tensorlease/core/holds.hpp"
#include "tensorlease/ipc/channel_kinds.hpp"
#include "tensorlease/ipc/domain_state.hpp"

namespace tensorlease::detail {

namespace {

// The work that one clock has in progress. Clocks may share a lane, which then shows the latest.
struct Lane {
  Guarded<HoldWord> member;
  std::atomic<std::uint64_t> work;  // | start time: 61 bits | phase: 3 bits |
};

constexpr int phase_bits = 3;
constexpr std::uint32_t lane_count = 40;

// The slowest sample's time and index share a word, so that the two always belong together. The
// time is the top bits of a positive float, which are ordered as the times are.
constexpr int index_bits = 40;
constexpr int dropped_float_bits = 31 - (64 - index_bits);
constexpr std::uint64_t index_of_key = (std::uint64_t{1} << index_bits) - 1;

std::uint64_t pack_sample(std::uint64_t time, std::uint64_t index) noexcept {
  const std::uint64_t bits = std::bit_cast<std::uint32_t>(static_cast<float>(time));
  return ((bits >> dropped_float_bits) << index_bits) | index;
}

std::uint64_t time_of_sample(std::uint64_t sample) noexcept {
  const auto bits = static_cast<std::uint32_t>((sample >> index_bits) << dropped_float_bits);
  // The object may have been reused, and then the bits are arbitrary.
  const auto time = std::bit_cast<float>(bits);
  return time < 1e18F ? static_cast<std::uint64_t>(time) : 0;
}

struct LoaderBody {
  Guarded<HoldWord> owner;  // The trainer. It is empty once the record is no longer listed.
  Guarded<std::int32_t> pid;
  Guarded<std::uint32_t> workers;
  SharedText<124> dataset;
  SharedText<108> slowest_key;
  std::atomic<std::uint64_t> slowest;
  std::atomic<std::uint64_t> batches;
  std::atomic<std::uint64_t> bytes_copied;
  std::atomic<std::uint64_t> start_time;
  std::atomic<std::uint64_t> ready_at;  // This is when the latest worker had finished starting.
  std::array<std::atomic<std::uint64_t>, 4> times;  // These follow the order of `LoaderPhase`.
  std::array<Lane, lane_count> lanes;
};
static_assert(sizeof(LoaderBody) <= sizeof(ObjectRecord::body));

constexpr std::array time_fields{&LoaderStats::dataset_time, &LoaderStats::collation_time,
                                 &LoaderStats::wait_time, &LoaderStats::trainer_time};

LoaderBody& loader_body(const Region& region, std::uint32_t object_id) noexcept {
  return *reinterpret_cast<LoaderBody*>(region.objects[object_id].body.data());
}

// Unlike `read_text`, this is safe if the object has been reused and the size is arbitrary.
template <std::size_t Capacity>
std::string read_bounded_text(const SharedText<Capacity>& text) {
  return {text.bytes.begin(), text.bytes.begin() + std::min<std::size_t>(text.size, Capacity)};
}

// Shortens long text between two characters, and marks the cut.
template <std::size_t Capacity>
void write_shortened_text(SharedText<Capacity>& shared, std::string_view text) noexcept {
  if (text.size() <= Capacity) return write_text(shared, text);
  std::size_t size = Capacity - 3;
  while (size > 0 && (text[size] & 0xc0) == 0x80) --size;
  std::array<char, Capacity> shortened{};
  std::fill_n(std::copy_n(text.begin(), size, shortened.begin()), 3, '.');
  write_text(shared, {shortened.data(), size + 3});
}

// Copies all but the owner and the work in progress, of which `to` then has none.
void copy_totals(const LoaderBody& from, LoaderBody& to) noexcept {
  const auto copy_text = [](const auto& source, auto& target) {
    for (std::size_t i = 0; i < source.bytes.size(); ++i)
      target.bytes[i].overwrite(source.bytes[i]);
    target.size.overwrite(source.size);
  };
  to.pid.overwrite(from.pid);
  to.workers.overwrite(from.workers);
  copy_text(from.dataset, to.dataset);
  copy_text(from.slowest_key, to.slowest_key);
  to.slowest = from.slowest.load();
  to.start_time = from.start_time.load();
  to.ready_at = 0;
  to.batches = from.batches.load();
  to.bytes_copied = from.bytes_copied.load();
  for (std::size_t i = 0; i < to.times.size(); ++i) to.times[i] = from.times[i].load();
  for (Lane& lane : to.lanes) lane.work = 0;
}

bool is_live_member(const Region& region, HoldWord word) noexcept {
  return word && word.id() < region.header->members_used.load() &&
         member_with_id(region, word.id()) == word;
}

// `region` is null for a private record. Work in progress counts, except in `only_when_ended`.
LoaderStats read_body(const LoaderBody& body, const Region* region, std::string id,
                      LoaderPhase only_when_ended = LoaderPhase::none) {
  LoaderStats stats;
  stats.id = std::move(id);
  stats.dataset = read_bounded_text(body.dataset);
  stats.pid = body.pid;
  stats.workers = body.workers;
  stats.start_time = body.start_time.load();
  stats.batches = body.batches.load();
  stats.bytes_copied = body.bytes_copied.load();
  const std::uint64_t slowest = body.slowest.load();
  stats.slowest_time = time_of_sample(slowest);
  stats.slowest_index = slowest & index_of_key;
  if (stats.slowest_index == index_of_key) stats.slowest_key = read_bounded_text(body.slowest_key);

  // A clock changes its lane and then adds to a total. This reads in the other order, so a phase
  // that ends meanwhile may be missed this once, but never counts twice.
  for (std::size_t i = 0; i < time_fields.size(); ++i) stats.*time_fields[i] = body.times[i].load();
  const std::uint64_t now = PhaseClock::now();
  for (const Lane& lane : body.lanes) {
    const std::uint64_t work = lane.work.load();
    const std::size_t index = (work & ((1U << phase_bits) - 1)) - 1;
    if (index + 1 == static_cast<std::size_t>(only_when_ended)) continue;
    if (index < time_fields.size() && (region == nullptr || is_live_member(*region, lane.member))) {
      stats.*time_fields[index] += now - std::min(work >> phase_bits, now);
    }
  }
  return stats;
}

}  // namespace

struct LoaderRecord::State {
  State(std::string_view name, Member& opener, OpenObject object)
      : id(name),
        control(std::move(object.control)),
        member(&opener),
        self(opener.self()),
        body(loader_body(opener.region(), object.id)) {}
  explicit State(std::string_view name)
      : id(name), private_body(std::make_unique<LoaderBody>()), body(*private_body) {}

  [[nodiscard]] bool is_inherited() const noexcept {
    return member != nullptr && member->self() != self;
  }

  std::string id;
  Storage control;  // This handle also keeps the member alive.
  const Member* member = nullptr;
  HoldWord self;
  std::unique_ptr<LoaderBody> private_body;
  LoaderBody& body;
  Pointer totals;  // Only the process that has published the record has this.
  std::atomic<std::uint64_t> epoch_start = 0;
};

LoaderRecord::LoaderRecord(std::unique_ptr<State> state) noexcept : state_(std::move(state)) {}

LoaderRecord::~LoaderRecord() {
  if (!state_->totals || state_->is_inherited()) return;
  // A forked child may keep the object open for much longer.
  state_->body.owner.overwrite({});
  copy_totals(state_->body, state_->totals->state_->body);
}

LoaderRecord::Pointer LoaderRecord::make_private(std::string_view id, std::string_view dataset) {
  auto state = std::make_unique<State>(id);
  state->body.pid.overwrite(getpid());
  write_shortened_text(state->body.dataset, dataset);
  return std::make_shared<LoaderRecord>(std::move(state));
}

LoaderRecord::Pointer LoaderRecord::publish(const Domain& domain, Pointer totals) {
  Member& member = DomainState::of(domain).member();
  const State& source = *totals->state_;
  const auto format_body = [&](std::uint32_t object_id, std::uint64_t /*control_offset*/) {
    loader_body(member.region(), object_id).owner.overwrite({});
  };
  auto state =
      std::make_unique<State>(source.id, member,
                              open_object(member, member.context(), loader_record_kind, source.id,
                                          {.format_control = {}, .format_body = format_body}));
  // The object may be this loader's earlier one, which a forked child has kept open.
  copy_totals(source.body, state->body);
  state->body.owner.overwrite(state->self);
  state->totals = std::move(totals);
  return std::make_shared<LoaderRecord>(std::move(state));
}

LoaderRecord::Pointer LoaderRecord::find(const Domain& domain, std::string_view id) {
  Member& member = DomainState::of(domain).member();
  std::optional<OpenObject> object = find_object(member, member.context(), loader_record_kind, id);
  if (!object) return nullptr;
  return std::make_shared<LoaderRecord>(std::make_unique<State>(id, member, *std::move(object)));
}

LoaderStats LoaderRecord::read() const {
  const Member* member = state_->member;
  return read_body(state_->body, member == nullptr ? nullptr : &member->region(), state_->id,
                   LoaderPhase::trainer);
}

void LoaderRecord::begin_epoch() noexcept { state_->epoch_start = PhaseClock::now(); }

void LoaderRecord::set_workers(std::uint32_t count) noexcept {
  if (!state_->is_inherited()) state_->body.workers.overwrite(count);
}

void LoaderRecord::add_batch() noexcept {
  if (!state_->is_inherited()) ++state_->body.batches;
}

void LoaderRecord::add_copied_bytes(std::uint64_t bytes) noexcept {
  if (bytes != 0 && !state_->is_inherited()) state_->body.bytes_copied += bytes;
}

bool LoaderRecord::is_slowest(std::uint64_t time) const noexcept {
  return !state_->is_inherited() && pack_sample(time, 0) > state_->body.slowest.load();
}

void LoaderRecord::add_sample(std::uint64_t time, std::uint64_t index,
                              std::string_view key) noexcept {
  if (!is_slowest(time)) return;
  std::array<char, 20> digits{};
  if (key.empty() && index >= index_of_key) {
    key = {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), index).ptr};
  }
  if (!key.empty()) write_shortened_text(state_->body.slowest_key, key);
  raise_to(state_->body.slowest, pack_sample(time, key.empty() ? index : index_of_key));
}

PhaseClock::PhaseClock(LoaderRecord::Pointer record, std::int32_t number) noexcept
    : record_(std::move(record)),
      lane_(number < 0 ? 0 : 1 + (static_cast<std::uint32_t>(number) % (lane_count - 1))) {}

std::uint64_t PhaseClock::now() noexcept {
  return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count();
}

void PhaseClock::enter(LoaderPhase phase, std::uint64_t time) noexcept {
  LoaderRecord::State& state = *record_->state_;
  const LoaderPhase ended = std::exchange(phase_, phase);
  const std::uint64_t start = std::exchange(start_, time);
  if (state.is_inherited()) return;
  // A worker first uses its clock when it is ready for a task.
  if (start == 0 && lane_ != 0) raise_to(state.body.ready_at, time);
  if (ended == LoaderPhase::none && phase == ended) return;
  Lane& lane = state.body.lanes[lane_];
  lane.member.overwrite(state.self);
  // The addition below releases this store to `read_body`, which acquires the totals first.
  lane.work.store((time << phase_bits) | static_cast<std::uint64_t>(phase),
                  std::memory_order_relaxed);
  if (ended == LoaderPhase::none) return;
  const bool ends_loop = ended == LoaderPhase::trainer && phase == LoaderPhase::none;
  if (ends_loop && start < state.epoch_start.load()) return;
  state.body.times[static_cast<std::size_t>(ended) - 1] += time - std::min(start, time);
  if (ended != LoaderPhase::wait) return;
  // A wait that the trainer's own work does not follow is the start or the end of an epoch.
  const std::uint64_t ready_at =
      phase == LoaderPhase::none ? time : std::min(state.body.ready_at.load(), time);
  if (ready_at > start) state.body.start_time += ready_at - start;
}

std::vector<LoaderStats> collect_loader_stats(const Region& region) {
  std::vector<LoaderStats> loaders;
  for (std::uint32_t id = 1; id < region.objects.used(); ++id) {
    const LoaderBody& body = loader_body(region, id);
    const auto is_listed = [&] {
      return region.objects[id].kind == loader_record_kind && is_live_member(region, body.owner);
    };
    if (!is_listed()) continue;
    LoaderStats stats = read_body(body, &region, read_text(region.objects[id].name));
    if (is_listed()) loaders.push_back(std::move(stats));
  }
  return loaders;
}

}  // namespace tensorlease::detail
