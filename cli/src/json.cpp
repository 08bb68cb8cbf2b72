// SPDX-License-Identifier: Apache-2.0
// Builds the JSON documents that the subcommands print.
#include "json.hpp"

#include <nlohmann/json.hpp>

#include "tensorlease/ipc/stats_fields.hpp"

namespace tensorlease::cli {

namespace {

using Json = nlohmann::ordered_json;

std::string dump(const Json& json) {
  return json.dump(2, ' ', true, Json::error_handler_t::replace) + '\n';
}

Json encode(const CheckResult& result) {
  return {{"check", result.check},
          {"status", result.status()},
          {"found", result.found},
          {"remedy", result.remedy.empty() ? Json() : Json(result.remedy)}};
}

Json encode(const Figures& figures) {
  Json json = Json::object();
  for (const auto& [name, value] : figures) json[std::string(name)] = value;
  return json;
}

Json encode(const detail::LoaderStats& loader) {
  const auto seconds = [](std::uint64_t time) { return static_cast<double>(time) / 1e9; };
  const bool has_sample = loader.slowest_time != 0;
  const Json index =
      loader.slowest_key.empty() ? Json(loader.slowest_index) : Json(loader.slowest_key);
  return {{"id", loader.id},
          {"dataset", loader.dataset},
          {"pid", loader.pid},
          {"workers", loader.workers},
          {"batches", loader.batches},
          {"dataset_seconds", seconds(loader.dataset_time)},
          {"collation_seconds", seconds(loader.collation_time)},
          {"wait_seconds", seconds(loader.wait_time)},
          {"trainer_seconds", seconds(loader.trainer_time)},
          {"bytes_copied", loader.bytes_copied},
          {"slowest_index", has_sample ? index : Json()},
          {"slowest_seconds", has_sample ? Json(seconds(loader.slowest_time)) : Json()}};
}

Json encode(const LoaderActivity& activity) {
  const detail::LoaderStats& spent = activity.spent;
  return {{"batches_per_second", activity.rate(spent.batches)},
          {"dataset_share", activity.share_of_workers(spent.dataset_time)},
          {"collation_share", activity.share_of_workers(spent.collation_time)},
          {"wait_share", activity.share(spent.wait_time)},
          {"bytes_copied_per_second", activity.rate(spent.bytes_copied)},
          {"bottleneck", detail::enum_name(activity.bottleneck)}};
}

Json encode(std::optional<double> number) { return number ? Json(*number) : Json(); }

Json encode(const CacheActivity& activity) {
  return {{"interval_hit_rate", encode(hit_rate_of(activity))},
          {"hits_per_second", activity.hits},
          {"misses_per_second", activity.misses},
          {"evictions_per_second", activity.evictions},
          {"rejections_per_second", activity.rejections}};
}

Json encode(const DomainReport& report);

// Encodes a vector, a struct of statistics, or one field of such a struct.
template <typename Value>
Json encode(const Value& value) {
  if constexpr (detail::StatsStruct<Value>) {
    Json json;
    detail::for_each_field(
        value, [&](const char* name, const auto& field) { json[name] = encode(field); });
    return json;
  } else if constexpr (std::is_enum_v<Value>) {
    return detail::enum_name(value);
  } else if constexpr (std::is_same_v<Value, std::uint64_t>) {
    return value == detail::no_limit ? Json() : Json(value);
  } else if constexpr (std::is_integral_v<Value> || std::is_same_v<Value, std::string>) {
    return value;
  } else {
    Json json = Json::array();
    for (const auto& item : value) json.push_back(encode(item));
    return json;
  }
}

Json encode(const DomainReport& report) {
  Json json{{"name", report.name}, {"state", report.state}};
  if (!report.stats) {
    json["problem"] = report.problem;
    return json;
  }
  json.update(encode(*report.stats));
  json["name"] = report.name;  // The statistics have an absolute path; show the name as given.
  for (std::size_t i = 0; i < report.queue_throughputs.size(); ++i) {
    const Throughput& throughput = report.queue_throughputs[i];
    json["queues"][i].update({{"sent_per_second", throughput.sent},
                              {"received_per_second", throughput.received},
                              {"bottleneck", throughput.bottleneck.key}});
  }
  for (std::size_t i = 0; i < report.topic_throughputs.size(); ++i) {
    const Throughput& throughput = report.topic_throughputs[i];
    json["topics"][i].update(
        {{"sent_per_second", throughput.sent}, {"bottleneck", throughput.bottleneck.key}});
  }
  for (std::size_t i = 0; i < report.stats->caches.size(); ++i) {
    Json& cache = json["caches"][i];
    cache["hit_rate"] = encode(hit_rate_of(report.stats->caches[i]));
    if (!report.cache_activities.empty()) cache.update(encode(report.cache_activities[i]));
  }
  json["loaders"] = encode(report.loaders);
  for (std::size_t i = 0; i < report.loader_activities.size(); ++i) {
    json["loaders"][i].update(encode(report.loader_activities[i]));
  }
  return json;
}

}  // namespace

std::string to_json(const std::vector<DomainReport>& reports) {
  return dump({{"domains", encode(reports)}});
}

std::string to_json(const std::vector<CheckResult>& results, bool passed) {
  return dump({{"passed", passed}, {"checks", encode(results)}});
}

std::string to_json(const StressReport& report) {
  Json json{{"passed", report.failures.empty()},
            {"interrupted", report.interrupted},
            {"failures", report.failures}};
  json.update(encode(report.figures));
  if (report.early.empty()) return dump(json);
  json["early"] = encode(report.early);
  json["end"] = encode(report.end);
  return dump(json);
}

}  // namespace tensorlease::cli
