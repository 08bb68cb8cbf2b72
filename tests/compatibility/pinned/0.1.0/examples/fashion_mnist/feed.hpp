// SPDX-License-Identifier: Apache-2.0
//
// How batches get from the loaders to the trainer. They may start in any order:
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

/// What the trainer asks of its loaders.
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

/// The trainer's end of one queue of batches.
class BatchReceiver {
 public:
  BatchReceiver(const tensorlease::Queue& queue, std::chrono::seconds patience)
      : queue_(queue), patience_(patience) {}

  /// The next batch, or nothing after the last. Throws if a loader ended early, or if no batch
  /// comes in time.
  std::optional<Batch> next();

  [[nodiscard]] std::int64_t received() const { return received_; }
  /// How many samples all the loaders will send. It is known from the first batch on.
  [[nodiscard]] std::int64_t expected() const { return expected_; }

 private:
  tensorlease::Queue queue_;
  std::chrono::seconds patience_;
  std::int64_t received_ = 0;
  std::int64_t expected_ = 0;
};

/// The trainer's end. Receive all of `test`, then `train`.
struct Feed {
  /// Opens the domain and posts a job for each loader.
  static Feed open(const std::string& domain_name, const Plan& plan, std::chrono::seconds patience);

  tensorlease::Queue jobs;  ///< its end tells the loaders that the trainer is gone
  BatchReceiver test;
  BatchReceiver train;
};

/// A loader's end.
struct Job {
  /// Waits for a job from the domain's trainer, and throws if none comes.
  static Job take(const tensorlease::Domain& domain);

  /// Sends one batch of a stream of `total` samples. Throws if the trainer is gone or stuck.
  void send(const tensorlease::Queue& queue, const Batch& batch, std::int64_t total) const;

  Plan plan;
  std::int64_t share;  ///< from 0, below `plan.loaders`
  tensorlease::Queue jobs;
  tensorlease::Queue test;
  tensorlease::Queue train;
};

}  // namespace fashion_mnist
