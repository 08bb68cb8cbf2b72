// SPDX-License-Identifier: Apache-2.0
//
// Three queues connect the trainer and the loaders, which may start in any order:
//
//   trainer --- "jobs" ---> each loader     one job each: which share of the batches to make
//   trainer <-- "test" ---- each loader     the test set, once
//   trainer <-- "train" --- each loader     the training set, once for each epoch
//
// A domain ends with its last member. A loader sends nothing until it has a job, so the trainer is
// a member before any loader can finish.
#pragma once

#include <tensorlease/tensorlease.hpp>

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

namespace fashion_mnist {

inline constexpr std::chrono::seconds default_patience{60};

/// A plan says what the trainer asks of its loaders.
struct Plan {
  std::int64_t loaders = 2;
  std::int64_t epochs = 10;
  std::int64_t batch_size = 128;
};

struct Batch {
  tensorlease::Tensor images;   ///< float32 [n, 28, 28], normalised
  tensorlease::Tensor labels;   ///< uint8 [n]
  tensorlease::Tensor indices;  ///< int64 [n]: where each sample is in its file
};

/// Receives the batches of one queue in the trainer.
class BatchReceiver {
 public:
  BatchReceiver(const tensorlease::Queue& queue, std::chrono::seconds patience)
      : queue_(queue), patience_(patience) {}

  /// Returns the next batch, or nothing after the last batch. Throws if a loader ended early, or if
  /// no batch comes in time.
  std::optional<Batch> next();

  [[nodiscard]] std::int64_t received() const { return received_; }
  /// Returns how many samples all the loaders will send, which is known from the first batch on.
  [[nodiscard]] std::int64_t expected() const { return expected_; }

 private:
  tensorlease::Queue queue_;
  std::chrono::seconds patience_;
  std::int64_t received_ = 0;
  std::int64_t expected_ = 0;
};

/// A feed is the trainer's end of the queues. Receive all of `test` before `train`.
struct Feed {
  /// Opens the domain and posts a job for each loader.
  static Feed open(const std::string& domain_name, const Plan& plan, std::chrono::seconds patience);

  tensorlease::Queue jobs;  ///< the end of this stream tells the loaders that the trainer is gone
  BatchReceiver test;
  BatchReceiver train;
};

/// A job is a loader's end of the queues, and its part of the plan.
struct Job {
  /// Waits for a job from the domain's trainer, and throws if none comes.
  static Job take(const tensorlease::Domain& domain);

  /// Sends one batch of a stream of `total` samples. Throws if the trainer is gone or stuck.
  void send(const tensorlease::Queue& queue, const Batch& batch, std::int64_t total) const;

  Plan plan;
  std::int64_t share;  ///< this loader's number, from 0 to `plan.loaders - 1`
  tensorlease::Queue jobs;
  tensorlease::Queue test;
  tensorlease::Queue train;
};

}  // namespace fashion_mnist
