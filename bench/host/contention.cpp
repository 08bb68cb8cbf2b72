// SPDX-License-Identifier: Apache-2.0
// This case compares a queue's throughput with many senders and receivers, and with one of each.
#include <algorithm>
#include <mutex>

#include "host/cases.hpp"
#include "host/stamp.hpp"
#include "support/process.hpp"
#include "support/rounds.hpp"
#include "support/shared.hpp"

namespace bench {
namespace {

constexpr const char* name = "many-to-many";
constexpr std::size_t rounds = 9;
constexpr std::int64_t messages = 600'000;

struct Totals {
  std::int64_t messages = 0;
  std::int64_t stamps = 0;
  std::int64_t start_ns = INT64_MAX;
  std::int64_t end_ns = 0;
};

/// Returns the millions of messages a second that one queue carries with `pairs` senders and as
/// many receivers.
double message_rate(unsigned pairs) {
  const Shared<Totals> totals;
  const Mutex totals_mutex;
  const Barrier ready(2 * pairs);
  const std::string domain_name = unique_name();
  const tensorlease::QueueOptions options{.senders = pairs};

  const auto sender = [&](unsigned index) {
    const auto domain = tensorlease::Domain::open(domain_name);
    const auto queue = domain.queue("work", options);
    ready.wait();
    const std::int64_t start = now_ns();
    for (std::int64_t stamp = index; stamp < messages; stamp += pairs) {
      queue.send({{tensor_name, stamped(domain, 4 * kib, stamp)}});
    }
    queue.finish_sending();
    const std::scoped_lock lock(totals_mutex);
    totals->start_ns = std::min(totals->start_ns, start);
  };
  const auto receiver = [&] {
    const auto queue = tensorlease::Domain::open(domain_name).queue("work", options);
    ready.wait();
    Totals own;
    while (const auto message = queue.receive()) {
      ++own.messages;
      own.stamps += stamp_of(message->at(tensor_name));
    }
    const std::scoped_lock lock(totals_mutex);
    totals->messages += own.messages;
    totals->stamps += own.stamps;
    totals->end_ns = now_ns();
  };

  // A single pair is fastest with a core each. With more pairs, the scheduler places the workers.
  std::vector<Worker> workers;
  for (unsigned index = 0; index < pairs; ++index) {
    workers.push_back({pairs == 1 ? Cores::first : Cores::both, [&, index] { sender(index); }});
    workers.push_back({pairs == 1 ? Cores::second : Cores::both, receiver});
  }
  run_workers(workers);
  check(totals->messages == messages && totals->stamps == messages * (messages - 1) / 2,
        "messages were lost, repeated or changed");
  return messages * 1e3 / static_cast<double>(totals->end_ns - totals->start_ns);
}

Rows measure() {
  const auto rates =
      interleave(rounds, {[] { return message_rate(4); }, [] { return message_rate(1); }});
  return {{.name = name,
           .unit = "M/s",
           .ours = rates[0],
           .peer = rates[1],
           .peer_name = "ours one-to-one",
           .target = 0.5,
           .better = Better::higher}};
}

}  // namespace

Measurement contention() { return {{name}, measure}; }

}  // namespace bench
