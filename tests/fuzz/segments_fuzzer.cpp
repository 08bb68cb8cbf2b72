// SPDX-License-Identifier: Apache-2.0
// Fuzzes the description of a relayed message, over segments that lie within larger storages. An
// accepted message must stay within its segments, and must survive being relayed again.
#include <unistd.h>

#include "fuzz.hpp"
#include "tensorlease/error.hpp"
#include "tensorlease/ipc/segments.hpp"

namespace tensorlease::fuzz {

namespace {

constexpr std::int64_t segment_size = 256;
constexpr std::int64_t margin = 64;

const Domain& domain() {
  static const Domain opened = Domain::open("fuzz-" + std::to_string(getpid()));
  return opened;
}

// No tensor here is on a GPU, so no function is needed to copy one.
detail::SegmentedMessage split(const Message& message) {
  return detail::split_message(message, domain(), nullptr);
}

// Returns a segment without a zero byte, between two margins of zeros.
Tensor make_segment() {
  Tensor segment =
      domain().zeros({segment_size + 2 * margin}, uint8).slice(0, margin, margin + segment_size);
  for (std::int64_t at = 0; at < segment_size; ++at) {
    segment.data<std::uint8_t>()[at] = static_cast<std::uint8_t>(at % 255 + 1);
  }
  return segment;
}

// Returns a tensor's elements, or no bytes if it is too large to copy, as a broadcast tensor can
// be.
std::string bytes_of(const Tensor& tensor) {
  if (tensor.nbytes() > 4096 || tensor.dtype().element_bits() % 8 != 0) return {};
  const Tensor copy = domain().copy(tensor);
  return copy.nbytes() == 0 ? ""
                            : std::string(static_cast<const char*>(copy.data()), copy.nbytes());
}

void check_relays_again(const Message& message) {
  const auto [description, segments] = split(message);
  const Message again = detail::assemble_message(description, segments, domain());
  require(again.payload() == message.payload() && again.size() == message.size(),
          "a message keeps its payload and its tensors");
  auto other = again.begin();
  for (const auto& [name, tensor] : message) {
    require(other->name == name && other->tensor.shape() == tensor.shape() &&
                bytes_of(other->tensor) == bytes_of(tensor),
            "a tensor keeps its name, its shape and its elements");
    ++other;
  }
}

}  // namespace

void test_one(std::string_view input) {
  static const std::vector<Tensor> segments{make_segment(), make_segment()};
  Message message;
  try {
    message = detail::assemble_message(input, segments, domain());
  } catch (const InvalidArgument&) {
    return;
  }
  for (const auto& [name, tensor] : message) {
    require_within_storage(tensor);
    require(bytes_of(tensor).find('\0') == std::string::npos, "a tensor is within its segment");
  }
  check_relays_again(message);
}

std::vector<std::string> seeds() {
  const Tensor matrix = domain().zeros({4, 6}, float32);
  const Message views({{"matrix", matrix},
                       {"column", matrix.select(1, 2)},
                       {"reversed", {matrix.storage(), int16, {3, 2}, {-2, 0}, 16}},
                       {"nothing", matrix.slice(0, 0, 0)}},
                      "payload");
  return {split(views).description, split({}).description};
}

}  // namespace tensorlease::fuzz
