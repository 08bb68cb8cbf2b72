// SPDX-License-Identifier: Apache-2.0
// Fuzzes control frames in both directions, and the text that is formatted from their contents.
#include "fuzz.hpp"
#include "tensorlease/core/text.hpp"
#include "tensorlease/ipc/frame.hpp"

namespace tensorlease::fuzz {

namespace {

template <typename Frame>
void decode(std::string_view input, std::size_t limit) {
  Frame frame;
  try {
    if (!detail::decode_frame(input, limit, frame)) return;
  } catch (const DomainError&) {
    return;
  }
  Frame again;
  require(detail::decode_frame(detail::encode_frame(frame), detail::max_reply_size, again) &&
              again.SerializeAsString() == frame.SerializeAsString(),
          "a frame survives being sent on");
}

}  // namespace

void test_one(std::string_view input) {
  decode<proto::Request>(input, detail::max_request_size);
  decode<proto::Reply>(input, detail::max_reply_size);
  for (const char c : detail::escape(input)) {
    require(static_cast<unsigned char>(c) >= 0x20 && c != 0x7f, "escaped text has no controls");
  }
}

std::vector<std::string> seeds() {
  proto::Request request;
  request.set_layout_version(1);
  request.mutable_join();
  proto::Reply reply;
  reply.set_refusal("no \xc3\xa9\x1b");
  reply.set_domain_id("0123456789abcdef");
  return {detail::encode_frame(request), detail::encode_frame(reply)};
}

}  // namespace tensorlease::fuzz
