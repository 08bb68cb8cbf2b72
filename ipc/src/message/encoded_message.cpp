// SPDX-License-Identifier: Apache-2.0
// Writes messages into cells, and reads them back with their holds.
#include "message/encoded_message.hpp"

#include <algorithm>
#include <cstring>
#include <limits>
#include <memory>
#include <unordered_map>
#include <unordered_set>

#include "message/metadata.hpp"
#include "tensorlease/core/cleanup.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

/// The buffers that a thread reuses from one message to the next.
struct MessageScratch {
  alignas(std::uint64_t) MessageBytes bytes{};
  MetadataEncoder encoder;
  MetadataDecoder decoder;
  std::vector<std::uint32_t> hold_of_tensor;
  std::vector<Hold> holds;
  std::vector<Storage> storages;
};

namespace {

// Up to this many tensors, comparing every pair is faster than hashing.
constexpr std::size_t few_tensors = 16;

using IndexOfSlot = std::unordered_map<std::uint32_t, std::size_t>;

struct MessageHeader {
  static constexpr std::uint32_t spilled = std::numeric_limits<std::uint32_t>::max();

  std::uint32_t hold_count;
  std::uint32_t meta_size;  // This is `spilled` if the message is in a storage of its own.
  std::uint64_t payload_size;
};

struct HoldRef {
  std::uint32_t slot;
  std::uint32_t word;  // The hold word's offset in the file, counted in words.
};

template <typename T>
T load(const std::byte* from) noexcept {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
std::byte* store(std::byte* to, const T& value) noexcept {
  std::memcpy(to, &value, sizeof value);
  return to + sizeof value;
}

std::byte* store_hold(std::byte* to, const Region& region, Hold hold) noexcept {
  const auto word = static_cast<std::uint32_t>(region.offset_of(hold.word) / sizeof(SharedWord));
  return store(to, HoldRef{hold.slot, word});
}

// Reads an encoded message that lies at `start`.
struct MessageView {
  explicit MessageView(const std::byte* bytes) noexcept
      : start(bytes), header(load<MessageHeader>(bytes)) {}

  [[nodiscard]] bool is_spilled() const noexcept {
    return header.meta_size == MessageHeader::spilled;
  }
  [[nodiscard]] std::size_t meta_offset() const noexcept {
    return sizeof(MessageHeader) + sizeof(HoldRef) * header.hold_count;
  }
  [[nodiscard]] std::size_t payload_offset() const noexcept {
    return meta_offset() + (is_spilled() ? 0 : header.meta_size);
  }
  [[nodiscard]] std::string_view text(std::size_t offset, std::size_t size) const noexcept {
    return {reinterpret_cast<const char*>(start) + offset, size};
  }
  [[nodiscard]] Hold hold(const Region& region, std::uint32_t index) const noexcept {
    const auto ref = load<HoldRef>(start + sizeof(MessageHeader) + sizeof(HoldRef) * index);
    return {ref.slot, reinterpret_cast<SharedWord*>(region.base()) + ref.word};
  }

  const std::byte* start;
  MessageHeader header;
};

// Copies the first `size` bytes of a cell. It copies at least the part that shares the stamp's
// cache line, since that fixed size takes a few moves and no call.
void copy_cell(MessageBytes& to, const MessageBytes& from, std::size_t size) noexcept {
  constexpr std::size_t first = cache_line - sizeof(std::uint64_t);
  std::memcpy(to.data(), from.data(), first);
  if (size > first) std::memcpy(&to[first], &from[first], size - first);
}

// This is a plain pointer, so that a destructor which sends after the thread's own destructors have
// run gets a new scratch space instead of a destroyed one.
constinit thread_local MessageScratch* idle_scratch = nullptr;

MessageScratch& take_scratch() {
  if (MessageScratch* idle = std::exchange(idle_scratch, nullptr)) [[likely]] {
    return *idle;
  }
  static const thread_local Finally free_at_exit(
      [] { delete std::exchange(idle_scratch, nullptr); });
  return *new MessageScratch;
}

[[noreturn, gnu::noinline]] void throw_of_another_domain(std::string_view name) {
  throw InvalidArgument(cat("tensor ", quote(name), " is of another domain; copy it first"));
}

[[gnu::noinline]] void check_names_differ(const Message& message) {
  std::unordered_set<std::string_view> seen;
  for (const Message::Entry& entry : message) {
    if (message.size() <= few_tensors ? message.find(entry.name) != &entry.tensor
                                      : !seen.insert(entry.name).second) {
      throw InvalidArgument(cat("the message has two tensors named ", quote(entry.name)));
    }
  }
}

// Makes a handle of each of the message's holds. If that fails, the remaining holds are released.
void adopt_all(Member& member, const MessageView& view, std::vector<Storage>& storages) {
  std::uint32_t next = 0;
  const Finally release_remaining([&] {
    while (next < view.header.hold_count) view.hold(member.region(), next++).release();
  });
  storages.reserve(view.header.hold_count);
  while (next < view.header.hold_count) {
    storages.push_back(member.adopt(view.hold(member.region(), next++)));
  }
}

// Builds the message. `scratch` must have a handle for each of the message's holds. If `spill` is
// not null, the encoded message lies in that storage.
Message decode_message(MessageScratch& scratch, const MessageView& view, Storage spill) {
  Message message;
  scratch.decoder.decode(view.text(view.meta_offset(), view.header.meta_size), scratch.storages,
                         message);
  if (view.header.payload_size > sizeof(MessageBytes)) {
    MessageAccess::set_payload(message, std::move(spill), view.payload_offset());
  } else if (view.header.payload_size != 0) {
    message.set_payload(std::string(view.text(view.payload_offset(), view.header.payload_size)));
  }
  return message;
}

// Builds a message whose holds stay where they are. `copy(hold)` returns a new hold on the same
// storage, or an empty hold if the message has been released.
template <typename Copy>
std::optional<Message> copy_and_decode(Member& member, MessageScratch& scratch, MessageView view,
                                       Copy copy) {
  const auto storage_at = [&](std::uint32_t index) {
    const Hold hold = copy(view.hold(member.region(), index));
    return hold.word != nullptr ? member.adopt(hold) : Storage();
  };
  Storage spill;
  if (view.is_spilled()) {
    spill = storage_at(0);
    if (!spill) return std::nullopt;
    view = MessageView(spill.data());
  }
  const Finally drop_handles([&storages = scratch.storages] { storages.clear(); });
  for (std::uint32_t index = 0; index < view.header.hold_count; ++index) {
    if (!scratch.storages.emplace_back(storage_at(index))) return std::nullopt;
  }
  return decode_message(scratch, view, std::move(spill));
}

}  // namespace

ScratchLease::ScratchLease() : scratch(take_scratch()) {}

ScratchLease::~ScratchLease() { delete std::exchange(idle_scratch, &scratch); }

OutgoingMessage::~OutgoingMessage() {
  for (const Hold& hold : scratch_.holds) release_after_wait(context_, hold);
  scratch_.holds.clear();
}

// This constructor delegates, so that the destructor releases the holds if the body throws.
OutgoingMessage::OutgoingMessage(Member& member, const Context& context, const Message& message)
    : OutgoingMessage(context) {
  if (message.size() > 1) check_names_differ(message);
  std::vector<Hold>& holds = scratch_.holds;
  holds.reserve(message.size() + 2);  // Two more are for a spill and for `hold_also`.
  scratch_.hold_of_tensor.clear();
  const auto index_of_slot =
      message.size() > few_tensors ? std::make_unique<IndexOfSlot>(message.size()) : nullptr;
  for (const auto& [name, tensor] : message) {
    if (!member.holds(tensor.storage())) throw_of_another_domain(name);
    const LocalHold& local = *StorageAccess::local(tensor.storage());
    const std::uint32_t slot = local.hold.slot;
    const std::size_t index = index_of_slot
                                  ? index_of_slot->try_emplace(slot, holds.size()).first->second
                                  : std::ranges::find(holds, slot, &Hold::slot) - holds.begin();
    if (local.data == nullptr) [[unlikely]] {
      local.check_not_inherited();
      if (index == holds.size()) local.fence_writes();
    }
    if (index == holds.size()) holds.push_back(add_hold(context, slot, context.self));
    scratch_.hold_of_tensor.push_back(static_cast<std::uint32_t>(index));
  }

  const std::string_view meta = scratch_.encoder.encode(message, scratch_.hold_of_tensor);
  const std::string_view payload = message.payload();
  size_ = sizeof(MessageHeader) + sizeof(HoldRef) * holds.size() + meta.size() + payload.size();
  const Storage spill = size_ > sizeof(MessageBytes) ? member.allocate(context, size_) : Storage();

  std::byte* at = spill ? spill.data() : scratch_.bytes.data();
  at = store(at, MessageHeader{static_cast<std::uint32_t>(holds.size()),
                               static_cast<std::uint32_t>(meta.size()), payload.size()});
  for (const Hold& hold : holds) at = store_hold(at, context.region, hold);
  meta.copy(reinterpret_cast<char*>(at), meta.size());
  payload.copy(reinterpret_cast<char*>(at + meta.size()), payload.size());

  if (spill) {
    holds.push_back(add_hold(context, spill.id().slot, context.self));
    at = store(scratch_.bytes.data(), MessageHeader{1, MessageHeader::spilled, 0});
    size_ = store_hold(at, context.region, holds.back()) - scratch_.bytes.data();
  }
}

void OutgoingMessage::hold_also(const Context& context, const Storage& storage) {
  scratch_.holds.push_back(add_hold(context, storage.id().slot, context.self));
}

const MessageBytes& OutgoingMessage::bytes() const noexcept { return scratch_.bytes; }

void OutgoingMessage::hand_over(HoldWord holder) noexcept {
  for (std::vector<Hold>& holds = scratch_.holds; !holds.empty(); holds.pop_back()) {
    holds.back().hand_over(holder);
    critical_window();
  }
}

void OutgoingMessage::place(MessageBytes& cell, HoldWord holder) noexcept {
  hand_over(holder);
  copy_cell(cell, scratch_.bytes, size_);
}

void OutgoingMessage::place(SharedMessage& cell, HoldWord holder) noexcept {
  hand_over(holder);
  for (std::size_t at = 0; at < size_; at += sizeof(std::uint64_t)) {
    // Release: pairs with `copy_message`, so that a reader who sees a new word also sees that the
    // old holder is stale.
    cell.words[at / sizeof(std::uint64_t)].store(load<std::uint64_t>(&scratch_.bytes[at]),
                                                 std::memory_order_release);
  }
}

HoldList::HoldList(const Region& region, const MessageBytes& bytes, HoldWord holder) noexcept
    : region_(region), start_(bytes.data()) {
  if (const MessageView view(start_); view.is_spilled()) {
    spill_ = view.hold(region, 0);
    if (spill_.word->load() != holder) return;
    start_ = region.heap + region.storages[spill_.slot].offset;
    size_ = 1;
  }
  size_ += MessageView(start_).header.hold_count;
}

HoldWord HoldList::holder_of(const Region& region, const MessageBytes& bytes) noexcept {
  const MessageView view(bytes.data());
  return view.header.hold_count == 0 ? HoldWord() : view.hold(region, 0).word->load();
}

Hold HoldList::operator[](std::uint32_t index) const noexcept {
  const bool is_spill = spill_.word != nullptr && index + 1 == size_;
  return is_spill ? spill_ : MessageView(start_).hold(region_, index);
}

void IncomingMessage::take(const MessageBytes& cell) noexcept {
  const Region& region = member_.region();
  const auto take_holds = [&](const MessageView& view) {
    for (std::uint32_t index = 0; index < view.header.hold_count; ++index) {
      view.hold(region, index).hand_over(member_.self());
      critical_window();
    }
  };
  const MessageView view(cell.data());
  take_holds(view);
  // The receiver will read the first storage. Its first line can travel while the slot's does.
  if (view.header.hold_count != 0) {
    __builtin_prefetch(region.heap + region.storages[view.hold(region, 0).slot].offset);
  }
  copy_cell(scratch_.bytes, cell,
            std::min(view.payload_offset() + view.header.payload_size, cell.size()));
  if (view.is_spilled()) {
    take_holds(MessageView(region.heap + region.storages[view.hold(region, 0).slot].offset));
  }
}

Message IncomingMessage::decode() {
  const Region& region = member_.region();
  const Finally drop_handles([&storages = scratch_.storages] { storages.clear(); });

  MessageView view(scratch_.bytes.data());
  Hold spill_hold;
  if (view.is_spilled()) {
    spill_hold = view.hold(region, 0);
    view = MessageView(region.heap + region.storages[spill_hold.slot].offset);
  }
  try {
    adopt_all(member_, view, scratch_.storages);
  } catch (...) {
    if (spill_hold.word != nullptr) spill_hold.release();
    throw;
  }
  return decode_message(scratch_, view,
                        spill_hold.word != nullptr ? member_.adopt(spill_hold) : Storage());
}

std::optional<Message> copy_message(Member& member, const Context& context,
                                    const SharedMessage& cell, HoldWord holder) {
  const ScratchLease lease;
  MessageScratch& scratch = lease.scratch;
  std::byte* at = scratch.bytes.data();
  // Acquire: pairs with `OutgoingMessage::place`.
  for (const auto& word : cell.words) at = store(at, word.load(std::memory_order_acquire));
  critical_window();
  if (is_stale(context.region, holder)) return std::nullopt;
  return copy_and_decode(member, scratch, MessageView(scratch.bytes.data()),
                         [&](Hold source) { return copy_hold(context, source.slot, holder); });
}

std::optional<Message> copy_message(Member& member, const Context& context,
                                    const MessageBytes& bytes, HoldWord holder) {
  const ScratchLease lease;
  return copy_and_decode(member, lease.scratch, MessageView(bytes.data()), [&](Hold source) {
    // In a large domain, the storage's record is a cache miss that can overlap the slot's.
    __builtin_prefetch(&context.region.storages[source.slot]);
    return copy_hold(context, source, holder);
  });
}

}  // namespace tensorlease::detail
