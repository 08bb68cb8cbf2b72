// SPDX-License-Identifier: Apache-2.0
//
// Implements the trainer's and the loaders' ends of the queues that feed.hpp describes.
#include "feed.hpp"

#include <array>
#include <stdexcept>

namespace fashion_mnist {
namespace {

using std::to_string;

tensorlease::Queue jobs_queue(const tensorlease::Domain& domain) {
  return domain.queue("jobs", {.capacity = tensorlease::Queue::unbounded, .senders = 1});
}

/// Opens a queue whose stream ends when every loader has finished or died.
tensorlease::Queue batch_queue(const tensorlease::Domain& domain, const char* name,
                               const Plan& plan) {
  return domain.queue(name, {.capacity = 16, .senders = plan.loaders});
}

}  // namespace

std::optional<Batch> BatchReceiver::next() {
  if (const auto message = queue_.receive(patience_)) {
    const std::int64_t total = std::stoll(std::string(message->payload()));
    if (expected_ != 0 && total != expected_) {
      throw std::runtime_error("the loaders read different data: one counts " + to_string(total) +
                               " " + queue_.name() + " samples, another " + to_string(expected_));
    }
    expected_ = total;
    received_ += message->at("labels").numel();
    return Batch{message->at("images"), message->at("labels"), message->at("indices")};
  }
  if (!queue_.ended()) {
    throw std::runtime_error("no " + queue_.name() + " batch came for " +
                             to_string(patience_.count()) +
                             " s: a loader has not started, has failed or is stopped");
  }
  if (received_ == 0 || received_ != expected_) {
    throw std::runtime_error("a loader ended early: " + to_string(received_) +
                             (expected_ == 0 ? "" : " of " + to_string(expected_)) + " " +
                             queue_.name() + " samples arrived");
  }
  return std::nullopt;
}

Feed Feed::open(const std::string& domain_name, const Plan& plan, std::chrono::seconds patience) {
  const auto domain = tensorlease::Domain::open(domain_name);
  Feed feed{.jobs = jobs_queue(domain),
            .test = {batch_queue(domain, "test", plan), patience},
            .train = {batch_queue(domain, "train", plan), patience}};
  for (std::int64_t share = 0; share < plan.loaders; ++share) {
    const std::array job{plan.loaders, plan.epochs, plan.batch_size, share};
    feed.jobs.send({{"job", domain.copy(job.data(), {std::ssize(job)}, tensorlease::int64)}});
  }
  return feed;
}

Job Job::take(const tensorlease::Domain& domain) {
  const auto jobs = jobs_queue(domain);
  const auto message = jobs.receive(default_patience);
  if (!message) throw std::runtime_error("no trainer in domain '" + domain.name() + "' sent a job");

  const auto* fields = message->at("job").data<std::int64_t>();
  const Plan plan{.loaders = fields[0], .epochs = fields[1], .batch_size = fields[2]};
  Job job{plan, fields[3], jobs, batch_queue(domain, "test", plan),
          batch_queue(domain, "train", plan)};
  // From here on the trainer notices this process's death, even before its first batch.
  job.test.begin_sending();
  job.train.begin_sending();
  return job;
}

void Job::send(const tensorlease::Queue& queue, const Batch& batch, std::int64_t total) const {
  const tensorlease::Message message(
      {{"images", batch.images}, {"labels", batch.labels}, {"indices", batch.indices}},
      to_string(total));
  constexpr auto step = 100ms;
  for (auto waited = step; !queue.send(message, step); waited += step) {
    if (jobs.ended()) throw std::runtime_error("the trainer ended before the last batch");
    if (waited >= default_patience) {
      throw std::runtime_error("the trainer took no batch for " +
                               to_string(default_patience.count()) + " s");
    }
  }
}

}  // namespace fashion_mnist
