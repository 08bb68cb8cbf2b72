// SPDX-License-Identifier: Apache-2.0
// Queries domains, and works out rates and bottlenecks from a series of their statistics.
#include "inspect/domain_report.hpp"

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <future>
#include <map>
#include <thread>

#include "output.hpp"
#include "tensorlease/core/wait.hpp"
#include "tensorlease/error.hpp"
#include "tensorlease/ipc/collect_stats.hpp"

namespace tensorlease::cli {

namespace {

using detail::Clock;
using detail::LoaderStats;

// A queue's depth changes quickly, so a single sample says little about who waits for whom.
constexpr int samples_per_interval = 8;

constexpr Bottleneck ended{"ended", "none: the stream has ended"};

Bottleneck find_bottleneck(std::span<const QueueStats> samples) {
  const QueueStats& first = samples.front();
  const QueueStats& last = samples.back();
  // A loader keeps a fixed number of batches in flight, so the depths of its queues mislead.
  if (is_queue_of_loader(last)) return {"loader", "see the loader's row"};
  const std::uint64_t sent = last.sent - first.sent;
  if (last.depth == 0 && last.closed) return ended;
  if (last.received == first.received) {
    if (last.depth == 0) return {"idle", "idle: it is empty and nothing is sent"};
    return {"receivers", "receivers: messages wait and none is taken"};
  }

  double depth = 0;
  for (const QueueStats& sample : samples) depth += static_cast<double>(sample.depth);
  depth /= static_cast<double>(samples.size());
  const auto capacity = static_cast<double>(last.capacity);
  if (depth >= 0.75 * capacity) return {"receivers", "receivers: it is mostly full"};
  if (depth <= std::min(0.25 * capacity, 1.0)) return {"senders", "senders: it is mostly empty"};
  if (last.depth > first.depth + sent / 10) return {"receivers", "receivers: it is filling"};
  if (first.depth > last.depth + sent / 10) return {"senders", "senders: it is emptying"};
  return {"neither", "neither: they keep pace"};
}

DomainReport query_domain(const std::string& name, Timeout timeout) {
  DomainReport report{name, "absent", "no process of this user has it open", {}};
  try {
    report.stats = detail::request_stats(detail::Address(name), timeout, &report.loaders);
    if (report.stats) report.state = "live";
  } catch (const Error& error) {
    const bool timed_out = dynamic_cast<const TimeoutError*>(&error) != nullptr;
    report.state = timed_out ? "not answering" : "refused";
    report.problem = error.what();
  }
  return report;
}

bool may_precede(const QueueStats& earlier, const QueueStats& later) {
  return earlier.name == later.name && earlier.sent <= later.sent &&
         earlier.received <= later.received;
}

bool may_precede(const TopicStats& earlier, const TopicStats& later) {
  return earlier.name == later.name && earlier.sent <= later.sent;
}

bool may_precede(const CacheStats& earlier, const CacheStats& later) {
  return earlier.name == later.name && earlier.hits <= later.hits &&
         earlier.misses <= later.misses && earlier.evictions <= later.evictions &&
         earlier.rejections <= later.rejections;
}

// Calls `measure` with the samples of each channel of the last snapshot, and the seconds that they
// span. A name may have been removed and created again, so the samples go back only as far as the
// counts could be those of the same channel.
template <typename Channel, typename Measure>
auto measure_each(std::vector<Channel> Stats::*channels, const std::vector<Stats>& snapshots,
                  const std::vector<Clock::time_point>& times, Measure measure) {
  std::vector<std::invoke_result_t<Measure, std::vector<Channel>, double>> results;
  for (const Channel& channel : snapshots.back().*channels) {
    std::vector<Channel> samples{channel};
    for (std::size_t i = snapshots.size() - 1; i-- > 0;) {
      const std::vector<Channel>& earlier = snapshots[i].*channels;
      const auto same = std::ranges::find_if(
          earlier, [&](const Channel& other) { return may_precede(other, samples.front()); });
      if (same == earlier.end()) break;
      samples.insert(samples.begin(), *same);
    }
    const Timeout span = times.back() - times[times.size() - samples.size()];
    results.push_back(measure(samples, in_seconds(span)));
  }
  return results;
}

DomainReport sample_domain(const std::string& name, Timeout timeout, Timeout interval) {
  std::vector<Stats> snapshots;
  std::vector<Clock::time_point> times;
  // Each loader is measured from the first snapshot that has it.
  std::map<std::string, std::pair<LoaderStats, Clock::time_point>> first_seen;
  while (true) {
    DomainReport report = query_domain(name, timeout);
    if (!report.stats) return report;
    times.push_back(Clock::now());
    snapshots.push_back(*report.stats);
    for (const LoaderStats& loader : report.loaders) {
      first_seen.try_emplace(loader.id, loader, times.back());
    }
    if (snapshots.size() > samples_per_interval) {
      const auto throughput = [](const auto& samples, double seconds) {
        return measure_throughput(samples, seconds);
      };
      const auto activity = [](const std::vector<CacheStats>& samples, double seconds) {
        return measure_activity(samples.front(), samples.back(), seconds);
      };
      report.queue_throughputs = measure_each(&Stats::queues, snapshots, times, throughput);
      report.topic_throughputs = measure_each(&Stats::topics, snapshots, times, throughput);
      report.cache_activities = measure_each(&Stats::caches, snapshots, times, activity);
      for (const LoaderStats& loader : report.loaders) {
        const auto& [first, time] = first_seen.at(loader.id);
        report.loader_activities.push_back(
            measure_activity(first, loader, in_seconds(times.back() - time)));
      }
      return report;
    }
    std::this_thread::sleep_for(interval / samples_per_interval);
  }
}

}  // namespace

std::vector<std::string> find_domains(std::istream& sockets, std::string_view prefix) {
  constexpr unsigned listening = 0x10000;
  std::vector<std::string> names;
  bool in_name = false;
  for (std::string line; std::getline(sockets, line);) {
    unsigned flags = 0;
    int path = 0;
    std::sscanf(line.c_str(), "%*x: %*x %*x %x %*x %*x %*u%n", &flags, &path);
    if (path == 0) {
      // The kernel prints a name's line feeds as they are.
      if (in_name) names.back() += '\n' + line;
      continue;
    }
    const std::string start = " @" + std::string(prefix);
    in_name = flags == listening && line.compare(path, start.size(), start) == 0;
    if (in_name) names.push_back(line.substr(path + start.size()));
  }
  // Anyone can bind any abstract name, and a name with a slash would be taken for a path.
  std::erase_if(names, [](const std::string& name) {
    return name.empty() || name.find('/') != std::string::npos;
  });
  std::ranges::sort(names);
  names.erase(std::unique(names.begin(), names.end()), names.end());
  return names;
}

Throughput measure_throughput(std::span<const QueueStats> samples, double seconds) {
  const auto rate = [&](std::uint64_t QueueStats::*count) {
    const std::uint64_t moved = samples.back().*count - samples.front().*count;
    return moved == 0 ? 0 : static_cast<double>(moved) / seconds;
  };
  return {rate(&QueueStats::sent), rate(&QueueStats::received), find_bottleneck(samples)};
}

Throughput measure_throughput(std::span<const TopicStats> samples, double seconds) {
  // To its slowest subscriber, a topic behaves like a queue.
  std::vector<QueueStats> as_queue;
  std::uint64_t received = 0;
  for (const TopicStats& topic : samples) {
    // `sent` and `depth` are not read at the same moment, so their difference may go back.
    received = std::max(received, topic.sent - std::min(topic.depth, topic.sent));
    as_queue.push_back({{}, topic.capacity, topic.depth, topic.sent, received, topic.closed, {}});
  }
  Throughput throughput = measure_throughput(as_queue, seconds);
  const TopicStats& last = samples.back();
  if (last.policy == TopicPolicy::latest) {
    throughput.bottleneck =
        last.closed ? ended : Bottleneck{"neither", "neither: nobody waits for room"};
  } else if (last.subscribers.empty() && !last.closed) {
    throughput.bottleneck = {"unheard", "none: it has no subscriber"};
  }
  return throughput;
}

CacheActivity measure_activity(const CacheStats& first, const CacheStats& last, double seconds) {
  const auto rate = [&](std::uint64_t CacheStats::*count) {
    const std::uint64_t added = last.*count - first.*count;
    return added == 0 ? 0 : static_cast<double>(added) / seconds;
  };
  return {rate(&CacheStats::hits), rate(&CacheStats::misses), rate(&CacheStats::evictions),
          rate(&CacheStats::rejections)};
}

LoaderActivity measure_activity(const LoaderStats& first, const LoaderStats& last, double seconds) {
  if (seconds == 0) {
    // The loader has only just appeared, so its totals are all that is known.
    const std::chrono::nanoseconds elapsed(last.wait_time + last.trainer_time);
    return {last, std::max(in_seconds(elapsed), 1e-9), detail::find_bottleneck(last)};
  }
  const LoaderStats spent = detail::since(first, last);
  // Workers tend to finish together, so an interval with few batches may show only a part of the
  // cycle. The totals decide then, unless the trainer or the workers stood still throughout.
  const bool is_partial = spent.batches < 2 * std::uint64_t{std::max(spent.workers, 1U)} &&
                          spent.trainer_time != 0 && spent.dataset_time + spent.collation_time != 0;
  return {spent, seconds, detail::find_bottleneck(is_partial ? last : spent)};
}

bool is_queue_of_loader(const QueueStats& queue) {
  // python/tensorlease/torch/_loader/pool.py makes these names of a pid and twelve random digits.
  int end = 0;
  std::sscanf(queue.name.c_str(), "loader-%*[0-9]-%*12[0-9a-f]%n", &end);
  return std::cmp_equal(end, queue.name.size()) && end > 12 && queue.name[end - 13] == '-';
}

std::vector<DomainReport> query_domains(const InspectOptions& options, bool with_rates) {
  std::vector<std::string> names = options.domains;
  if (names.empty()) {
    std::ifstream sockets("/proc/net/unix");
    if (!sockets) throw Error("cannot read /proc/net/unix to find the domains; name one instead");
    names = find_domains(sockets, detail::Address::abstract_prefix());
  }

  std::vector<std::future<DomainReport>> futures;
  futures.reserve(names.size());
  for (const std::string& name : names) {
    futures.push_back(std::async(std::launch::async, [&] {
      const Timeout timeout = from_seconds(options.timeout);
      return with_rates ? sample_domain(name, timeout, from_seconds(options.interval))
                        : query_domain(name, timeout);
    }));
  }
  std::vector<DomainReport> reports;
  for (std::future<DomainReport>& future : futures) {
    DomainReport report = future.get();
    // A domain that was found, and has ended since, is left out unless the user named it.
    if (report.state != "absent" || !options.domains.empty()) {
      reports.push_back(std::move(report));
    }
  }
  return reports;
}

}  // namespace tensorlease::cli
