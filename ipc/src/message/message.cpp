// SPDX-License-Identifier: Apache-2.0
// The calls of the public `Message`.
#include "tensorlease/message.hpp"

#include <algorithm>

#include "tensorlease/core/text.hpp"

namespace tensorlease {

using namespace detail;

namespace {

[[noreturn, gnu::noinline]] void throw_null_tensor(std::string_view name) {
  throw InvalidArgument(cat("cannot add ", quote(name), " to a message: the tensor is null"));
}

}  // namespace

Message::Message(std::initializer_list<Entry> entries, std::string payload)
    : entries_(entries), payload_(std::move(payload)) {
  for (const Entry& entry : entries) {
    if (!entry.tensor) throw_null_tensor(entry.name);
  }
}

void Message::add(std::string name, Tensor tensor) {
  if (!tensor) throw_null_tensor(name);
  entries_.push_back({std::move(name), std::move(tensor)});
}

void Message::set_payload(std::string payload) {
  payload_ = std::move(payload);
  payload_storage_ = Storage();
}

const Tensor& Message::at(std::string_view name) const {
  if (const Tensor* tensor = find(name)) return *tensor;
  constexpr std::size_t most_names = 16;
  std::string names;
  for (std::size_t i = 0; i < std::min(size(), most_names); ++i) {
    names += cat(i == 0 ? ": " : ", ", quote(entries_[i].name));
  }
  throw InvalidArgument(cat("the message has no tensor ", quote(name), "; it has ", size(), names,
                            size() > most_names ? ", ..." : ""));
}

const Tensor* Message::find(std::string_view name) const noexcept {
  const auto entry = std::ranges::find(entries_, name, &Entry::name);
  return entry == entries_.end() ? nullptr : &entry->tensor;
}

std::string_view Message::payload() const {
  if (!payload_storage_) return payload_;
  return {reinterpret_cast<const char*>(payload_storage_.data()) + payload_offset_,
          payload_storage_.size() - payload_offset_};
}

}  // namespace tensorlease
