// SPDX-License-Identifier: Apache-2.0
// The description of a relayed message, over pieces that lie within larger storages. What is
// accepted must stay within its pieces, and survive being relayed again.
#include <unistd.h>

#include "codec/pieces.hpp"
#include "fuzz.hpp"
#include "tensorlease/error.hpp"

namespace tensorlease::fuzz {

namespace {

constexpr std::int64_t piece_size = 256;
constexpr std::int64_t margin = 64;

const Domain& domain() {
  static const Domain opened = Domain::open("fuzz-" + std::to_string(getpid()));
  return opened;
}

// A piece has no zero in it, and its margins have nothing else.
Tensor make_piece() {
  Tensor piece =
      domain().zeros({piece_size + 2 * margin}, uint8).slice(0, margin, margin + piece_size);
  for (std::int64_t at = 0; at < piece_size; ++at) {
    piece.data<std::uint8_t>()[at] = static_cast<std::uint8_t>(at % 255 + 1);
  }
  return piece;
}

// Nothing for a tensor that is too large to copy, as a broadcast one can be.
std::string bytes_of(const Tensor& tensor) {
  if (tensor.nbytes() > 4096 || tensor.dtype().element_bits() % 8 != 0) return {};
  const Tensor copy = domain().copy(tensor);
  return copy.nbytes() == 0 ? ""
                            : std::string(static_cast<const char*>(copy.data()), copy.nbytes());
}

void check_relays_again(const Message& message) {
  const python::Pieces pieces = python::split(message, domain());
  const Message again = python::assemble(pieces.description, pieces.runs, domain());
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
  static const std::vector<Tensor> pieces{make_piece(), make_piece()};
  Message message;
  try {
    message = python::assemble(input, pieces, domain());
  } catch (const InvalidArgument&) {
    return;
  }
  for (const auto& [name, tensor] : message) {
    require_within_storage(tensor);
    require(bytes_of(tensor).find('\0') == std::string::npos, "a tensor is within its piece");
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
  return {python::split(views, domain()).description, python::split({}, domain()).description};
}

}  // namespace tensorlease::fuzz
