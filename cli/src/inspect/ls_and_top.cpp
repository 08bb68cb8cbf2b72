// SPDX-License-Identifier: Apache-2.0
// The `ls` and `top` subcommands, and the tables that they print.
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <iostream>
#include <sstream>
#include <thread>

#include "commands.hpp"
#include "json.hpp"
#include "output.hpp"
#include "tensorlease/core/text.hpp"
#include "tensorlease/core/wait.hpp"
#include "tensorlease/ipc/channel_kinds.hpp"
#include "tensorlease/ipc/stats_fields.hpp"

namespace tensorlease::cli {

namespace {

using namespace detail;

std::string format_rate(double rate) {
  const long long tenths = std::llround(rate * 10);
  return rate < 100 ? cat(tenths / 10, ".", tenths % 10) : cat(tenths / 10);
}

std::string describe_members(std::vector<MemberStats> members) {
  std::ranges::stable_sort(members, std::greater<>(),
                           [](const MemberStats& member) { return member.held.bytes; });
  std::vector<Row> rows{{"PID", "HELD", "STORAGES", "LIMBO", "COMMAND"}};
  for (const MemberStats& member : members) {
    rows.push_back({cat(member.pid), format_bytes(member.held.bytes), cat(member.held.storages),
                    format_bytes(member.limbo.bytes), member.command});
  }
  return '\n' + format_table(rows, "rrrrl");
}

std::string describe_channels(const char* /*noun*/, const std::vector<QueueStats>& queues,
                              const DomainReport& report) {
  const std::vector<Throughput>& throughputs = report.queue_throughputs;
  std::vector<Row> rows{throughputs.empty()
                            ? Row{"QUEUE", "DEPTH", "HELD", "SENT", "RECEIVED", "STATE"}
                            : Row{"QUEUE", "DEPTH", "HELD", "SENT/S", "RECEIVED/S", "BOTTLENECK"}};
  // `top` has a row for each loader, so it only sums up what their many queues hold.
  std::optional<QueueStats> of_loaders;
  for (std::size_t i = 0; i < queues.size(); ++i) {
    const QueueStats& queue = queues[i];
    if (!throughputs.empty() && is_queue_of_loader(queue)) {
      if (!of_loaders) of_loaders.emplace();
      of_loaders->depth += queue.depth;
      of_loaders->held.bytes += queue.held.bytes;
      continue;
    }
    Row row = throughputs.empty()
                  ? Row{cat(queue.sent), cat(queue.received), queue.closed ? "closed" : "open"}
                  : Row{format_rate(throughputs[i].sent), format_rate(throughputs[i].received),
                        std::string(throughputs[i].bottleneck.text)};
    if (queue.taken != 0) row.back() += cat(", ", queue.taken, " taken");
    if (queue.failed != 0) row.back() += cat(", ", queue.failed, " failed");
    const std::string limit = queue.capacity == no_limit ? "" : cat("/", queue.capacity);
    row.insert(row.begin(), {queue.name, cat(queue.depth, limit), format_bytes(queue.held.bytes)});
    rows.push_back(std::move(row));
  }
  if (of_loaders) {
    rows.push_back(
        {"(the loaders')", cat(of_loaders->depth), format_bytes(of_loaders->held.bytes)});
  }
  return '\n' + format_table(rows, "lrrrrl");
}

std::string format_share(double share) { return cat(std::llround(share * 100), "%"); }

// The explanation begins with the word that a queue's would, from the workers to the trainer.
std::string explain(LoaderBottleneck bottleneck) {
  if (bottleneck == LoaderBottleneck::dataset) return "senders: the dataset";
  if (bottleneck == LoaderBottleneck::collation) return "senders: collation";
  if (bottleneck == LoaderBottleneck::trainer) return "receivers: the trainer";
  if (bottleneck == LoaderBottleneck::other) return "other: such as the sampler";
  return "idle: no batch is on its way";
}

std::string describe_slowest(const LoaderStats& loader) {
  if (loader.slowest_time == 0) return "-";
  const std::string index =
      loader.slowest_key.empty() ? cat(loader.slowest_index) : loader.slowest_key;
  return cat(index, " (", format_rate(static_cast<double>(loader.slowest_time) / 1e6), " ms)");
}

std::string describe_loaders(const DomainReport& report) {
  std::vector<Row> rows{{"LOADER", "PID", "WORKERS", "BATCHES/S", "DATASET", "COLLATION", "WAIT",
                         "COPIED/S", "SLOWEST", "BOTTLENECK"}};
  for (const LoaderActivity& activity : report.loader_activities) {
    const LoaderStats& spent = activity.spent;
    rows.push_back({spent.dataset, cat(spent.pid), cat(spent.workers),
                    format_rate(activity.rate(spent.batches)),
                    format_share(activity.share_of_workers(spent.dataset_time)),
                    format_share(activity.share_of_workers(spent.collation_time)),
                    format_share(activity.share(spent.wait_time)),
                    format_bytes(std::llround(activity.rate(spent.bytes_copied))),
                    describe_slowest(spent), explain(activity.bottleneck)});
  }
  return rows.size() == 1 ? "" : '\n' + format_table(rows, "lrrrrrrrrl");
}

// Lists the subscribers of each topic, the slowest first.
std::string describe_subscribers(std::vector<TopicStats> topics) {
  std::vector<Row> rows{{"SUBSCRIBER OF", "PID", "UNREAD"}};
  for (TopicStats& topic : topics) {
    std::ranges::stable_sort(topic.subscribers, std::greater<>(), &SubscriberStats::unread);
    for (const SubscriberStats& subscriber : topic.subscribers) {
      rows.push_back({topic.name, cat(subscriber.pid), cat(subscriber.unread)});
    }
  }
  return rows.size() == 1 ? "" : '\n' + format_table(rows, "lrr");
}

std::string describe_channels(const char* /*noun*/, const std::vector<TopicStats>& topics,
                              const DomainReport& report) {
  const std::vector<Throughput>& throughputs = report.topic_throughputs;
  std::vector<Row> rows{{"TOPIC", "POLICY", "SUBSCRIBERS", "DEPTH", "HELD",
                         throughputs.empty() ? "SENT" : "SENT/S",
                         throughputs.empty() ? "STATE" : "BOTTLENECK"}};
  for (std::size_t i = 0; i < topics.size(); ++i) {
    const TopicStats& topic = topics[i];
    const char* state = topic.closed ? "closed" : "open";
    rows.push_back({topic.name, enum_name(topic.policy), cat(topic.subscribers.size()),
                    cat(topic.depth, "/", topic.capacity), format_bytes(topic.held.bytes),
                    throughputs.empty() ? cat(topic.sent) : format_rate(throughputs[i].sent),
                    std::string(throughputs.empty() ? state : throughputs[i].bottleneck.text)});
  }
  return '\n' + format_table(rows, "llrrrrl") + describe_subscribers(topics);
}

// Only a cache without a miss shows 100%, and only one without a hit shows 0%.
std::string format_hit_rate(std::optional<double> rate) {
  if (!rate) return "-";
  return format_share(*rate == 0 || *rate == 1 ? *rate : std::clamp(*rate, 0.01, 0.99));
}

std::string describe_channels(const char* /*noun*/, const std::vector<CacheStats>& caches,
                              const DomainReport& report) {
  const std::vector<CacheActivity>& activities = report.cache_activities;
  std::vector<Row> rows{{"CACHE", "POLICY", "ENTRIES", "BYTES", "CAPACITY", "HIT RATE"}};
  for (const char* count : {"HITS", "MISSES", "EVICTIONS", "REJECTIONS"}) {
    rows.front().push_back(cat(count, activities.empty() ? "" : "/S"));
  }
  for (std::size_t i = 0; i < caches.size(); ++i) {
    const CacheStats& cache = caches[i];
    Row row =
        activities.empty()
            ? Row{format_hit_rate(hit_rate_of(cache)), cat(cache.hits), cat(cache.misses),
                  cat(cache.evictions), cat(cache.rejections)}
            : Row{format_hit_rate(hit_rate_of(activities[i])), format_rate(activities[i].hits),
                  format_rate(activities[i].misses), format_rate(activities[i].evictions),
                  format_rate(activities[i].rejections)};
    row.insert(row.begin(), {cache.name, enum_name(cache.policy), cat(cache.entries),
                             format_bytes(cache.bytes), format_bytes(cache.capacity)});
    rows.push_back(std::move(row));
  }
  return '\n' + format_table(rows, "llrrrrrrrr");
}

// Any other kind of channel gets a column for each of its counts, and two for what it holds.
template <typename ChannelStats>
std::string describe_channels(const char* noun, const std::vector<ChannelStats>& channels,
                              const DomainReport& /*report*/) {
  Row headings{noun};
  for_each_field(channels.front(), [&]<typename Field>(const char* name, const Field&) {
    if (std::is_integral_v<Field>) headings.emplace_back(name);
  });
  headings.insert(headings.end(), {"held", "storages"});
  for (std::string& heading : headings) {
    for (char& c : heading) c = c == '_' ? ' ' : static_cast<char>(std::toupper(c));
  }
  std::vector<Row> rows{headings};
  for (const ChannelStats& channel : channels) {
    Row& row = rows.emplace_back(Row{channel.name});
    for_each_field(channel, [&]<typename Field>(const char*, const Field& field) {
      if constexpr (std::is_integral_v<Field>) row.push_back(cat(field));
    });
    row.insert(row.end(), {format_bytes(channel.held.bytes), cat(channel.held.storages)});
  }
  return '\n' + format_table(rows, 'l' + std::string(headings.size() - 1, 'r'));
}

std::string describe_tickets(const std::vector<ScopeStats>& scopes) {
  std::vector<Row> rows{{"SCOPE", "UNREDEEMED TICKETS", "HELD"}};
  for (const ScopeStats& scope : scopes) {
    if (scope.tickets == 0) continue;
    rows.push_back({scope.name.empty() ? "(the domain's)" : scope.name, cat(scope.tickets),
                    format_bytes(scope.held.bytes)});
  }
  return rows.size() == 1 ? "" : '\n' + format_table(rows, "lrr");
}

// Lists the holders of GPU memory. Returns no text for a domain that has none.
std::string describe_gpus(const Stats& stats) {
  if (stats.device_held.storages + stats.device_mapped.storages == 0) return {};
  std::vector<Row> rows{{"ON GPUS", "HELD", "STORAGES", "LIMBO", "MAPPED"}};
  const auto add = [&rows](std::string holder, Usage held, Usage limbo = {}, Usage mapped = {}) {
    if (held.storages + limbo.storages + mapped.storages == 0) return;
    rows.push_back({std::move(holder), format_bytes(held.bytes), cat(held.storages),
                    format_bytes(limbo.bytes), format_bytes(mapped.bytes)});
  };
  add("all", stats.device_held, stats.device_limbo, stats.device_mapped);
  for (const MemberStats& member : stats.members) {
    add(cat("pid ", member.pid), member.device_held, member.device_limbo, member.device_mapped);
  }
  for_each_channel_kind([&](const auto& kind) {
    for (const auto& channel : stats.*kind.list) {
      add(cat(kind.noun, " ", channel.name), channel.device_held);
    }
  });
  for (const ScopeStats& scope : stats.scopes) {
    add(scope.name.empty() ? "tickets" : "scope " + scope.name, scope.device_held);
  }
  return '\n' + format_table(rows, "lrrrr");
}

std::string describe(const std::vector<DomainReport>& reports) {
  if (reports.empty()) return "You have no live domain. One named by a path must be given.\n";
  std::string text;
  for (const DomainReport& report : reports) {
    text += cat(text.empty() ? "" : "\n", "domain ", quote(report.name), ": ");
    if (!report.stats) {
      text += cat(paint(report.state, Colour::red), ": ", escape(report.problem), "\n");
      continue;
    }
    const Stats& stats = *report.stats;
    text += cat(format_bytes(stats.held.bytes), " held, ", format_bytes(stats.limbo.bytes),
                " of it in limbo; ", format_bytes(stats.committed_bytes), " committed; capacity ",
                format_bytes(stats.capacity), " (", enum_name(stats.backing), ")\n");
    text += describe_loaders(report);
    for_each_channel_kind([&](const auto& kind) {
      const auto& channels = stats.*kind.list;
      if (!channels.empty()) text += describe_channels(kind.noun, channels, report);
    });
    text += describe_tickets(stats.scopes) + describe_members(stats.members) + describe_gpus(stats);
  }
  return text;
}

int print(const std::vector<DomainReport>& reports, bool json) {
  std::cout << (json ? to_json(reports) : describe(reports));
  const auto is_live = [](const DomainReport& report) { return report.stats.has_value(); };
  return std::ranges::all_of(reports, is_live) ? 0 : exit_failed;
}

// Draws as much of `text` as fits over the last frame. Long lines are cut by turning wrapping off.
void redraw(const std::string& text) {
  winsize size{};
  const int height = ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 ? size.ws_row : 0;
  std::string frame = "\x1b[H\x1b[?7l";
  std::istringstream lines(text);
  int row = 1;
  for (std::string line; (height == 0 || row < height) && std::getline(lines, line); ++row) {
    frame += cat("\x1b[K", line, "\n");
  }
  std::cout << frame + "\x1b[?7h\x1b[J" << std::flush;
}

}  // namespace

int run_ls(const InspectOptions& options, bool json) {
  return print(query_domains(options, false), json);
}

int run_top(const InspectOptions& options, bool json) {
  if (json || options.once || !is_terminal(STDOUT_FILENO)) {
    return print(query_domains(options, true), json);
  }
  while (std::cout) {
    const auto next = Clock::now() + from_seconds(options.interval);
    redraw(describe(query_domains(options, true)));
    std::this_thread::sleep_until(next);
  }
  return exit_failed;
}

}  // namespace tensorlease::cli
