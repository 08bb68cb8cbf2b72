// SPDX-License-Identifier: Apache-2.0
// Carries statistics over the control socket, by walking the lists in stats_fields.hpp.
#include "stats/encoded_stats.hpp"

#include "tensorlease/error.hpp"
#include "tensorlease/ipc/collect_stats.hpp"
#include "tensorlease/ipc/control_client.hpp"
#include "tensorlease/ipc/stats_fields.hpp"

namespace tensorlease::detail {

namespace {

template <typename Value>
void encode(const Value& value, proto::EncodedStats& encoded) {
  if constexpr (StatsStruct<Value>) {
    for_each_field(value, [&](const char*, const auto& field) { encode(field, encoded); });
  } else if constexpr (std::is_same_v<Value, std::string>) {
    encoded.add_strings(value);
  } else if constexpr (std::is_scalar_v<Value>) {
    encoded.add_numbers(static_cast<std::uint64_t>(value));
  } else {
    encoded.add_numbers(value.size());
    for (const auto& item : value) encode(item, encoded);
  }
}

void check(bool is_valid) {
  if (!is_valid) throw DomainError("its member's statistics are malformed");
}

struct Decoder {
  template <typename Value>
  void decode(Value& value) {
    if constexpr (StatsStruct<Value>) {
      for_each_field(value, [this](const char*, auto& field) { this->decode(field); });
    } else if constexpr (std::is_same_v<Value, std::string>) {
      check(strings_read < encoded.strings_size());
      value = encoded.strings(strings_read++);
    } else {
      check(numbers_read < encoded.numbers_size());
      const std::uint64_t number = encoded.numbers(numbers_read++);
      if constexpr (std::is_scalar_v<Value>) {
        value = static_cast<Value>(number);
        check(static_cast<std::uint64_t>(value) == number);
      } else {
        // The vector grows item by item, so a false length fails before it takes much memory.
        while (value.size() < number) decode(value.emplace_back());
      }
    }
  }

  const proto::EncodedStats& encoded;
  int numbers_read = 0;
  int strings_read = 0;
};

template <typename Value>
proto::EncodedStats encode_whole(const Value& value) {
  proto::EncodedStats encoded;
  encode(value, encoded);
  return encoded;
}

template <typename Value>
Value decode_whole(const proto::EncodedStats& encoded) {
  Value value;
  Decoder decoder{encoded};
  decoder.decode(value);
  check(decoder.numbers_read == encoded.numbers_size() &&
        decoder.strings_read == encoded.strings_size());
  return value;
}

}  // namespace

proto::EncodedStats encode_stats(const Stats& stats) { return encode_whole(stats); }

proto::EncodedStats encode_loader_stats(const std::vector<LoaderStats>& loaders) {
  return encode_whole(loaders);
}

Stats decode_stats(const proto::EncodedStats& encoded) { return decode_whole<Stats>(encoded); }

std::optional<Stats> request_stats(const Address& address, Timeout timeout,
                                   std::vector<LoaderStats>* loaders) {
  proto::Request request;
  request.mutable_status();
  PeerDeadline deadline(timeout);
  const std::optional<Response> response = send_request(address, request, deadline);
  if (!response) return std::nullopt;
  Stats stats = decode_stats(response->reply.stats());
  stats.name = address.name();
  if (loaders != nullptr && response->reply.has_loaders()) {
    *loaders = decode_whole<std::vector<LoaderStats>>(response->reply.loaders());
  }
  return stats;
}

}  // namespace tensorlease::detail
