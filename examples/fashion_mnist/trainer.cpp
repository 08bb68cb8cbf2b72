// SPDX-License-Identifier: Apache-2.0
//
// The trainer fits a softmax classifier to the batches that loader processes put in shared memory.
#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <unistd.h>

#include <chrono>
#include <cinttypes>
#include <cstdio>
#include <string>
#include <vector>

#include "feed.hpp"
#include "report_error.hpp"
#include "softmax.hpp"

namespace fashion_mnist {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

/// Records the totals of a period of training. The time excludes testing.
struct Tally {
  double samples = 0;
  double bytes = 0;
  double loss = 0;
  Seconds time{};
  Seconds receiving{};

  void add(const Tally& other) {
    samples += other.samples;
    bytes += other.bytes;
    loss += other.loss;
    time += other.time;
    receiving += other.receiving;
  }
};

/// Draws a progress bar on a terminal's last line, and nothing in a pipe or a file.
class ProgressBar {
 public:
  ~ProgressBar() { erase(); }

  void show(double fraction) {
    const int percent = static_cast<int>(fraction * 100);
    if (!terminal_ || percent == shown_) return;
    shown_ = percent;
    std::printf("\r[%-50s] %3d%%", std::string(percent / 2, '#').c_str(), percent);
    std::fflush(stdout);
  }

  void erase() {
    if (shown_ >= 0) std::fputs("\r\033[K", stdout);
    std::fflush(stdout);
    shown_ = -1;
  }

 private:
  bool terminal_ = isatty(STDOUT_FILENO) != 0;
  int shown_ = -1;
};

double percent_correct(const SoftmaxClassifier& model, const std::vector<Batch>& batches) {
  std::int64_t correct = 0;
  std::int64_t samples = 0;
  for (const Batch& batch : batches) {
    correct += model.count_correct(batch);
    samples += batch.labels.numel();
  }
  return 100 * static_cast<double>(correct) / static_cast<double>(samples);
}

/// Trains until `epoch` epochs' worth of samples has arrived. The loaders drift apart, so this call
/// may include a few batches of the next epoch.
Tally train_epoch(SoftmaxClassifier& model, BatchReceiver& batches, std::int64_t epoch,
                  std::int64_t epochs) {
  constexpr double first_learning_rate = 0.05;  // the rate falls to 0 with the last batch
  ProgressBar bar;
  Tally tally;
  do {
    const auto start = Clock::now();
    const auto batch = batches.next();
    if (!batch) break;
    const auto received = Clock::now();

    const auto size = static_cast<double>(batch->labels.numel());
    const double done =
        (static_cast<double>(batches.received()) - size) / static_cast<double>(batches.expected());
    const double loss = model.fit(*batch, static_cast<float>(first_learning_rate * (1 - done)));
    tally.add({.samples = size,
               .bytes = static_cast<double>(batch->images.nbytes()),
               .loss = loss,
               .time = Clock::now() - start,
               .receiving = received - start});
    bar.show(done);
  } while (batches.received() < batches.expected() / epochs * epoch);
  return tally;
}

void train(const std::string& domain_name, const Plan& plan, std::chrono::seconds patience) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // so that a pipe gets each line as it is printed
  Feed feed = Feed::open(domain_name, plan, patience);

  // Keeping a batch keeps its memory: the test set stays where the loaders wrote it, even after
  // they have ended.
  std::vector<Batch> test_set;
  while (auto batch = feed.test.next()) test_set.push_back(std::move(*batch));
  std::printf("Fitting a softmax classifier: loaders %" PRId64 ", batch size %" PRId64
              ", test images %" PRId64 "\n\nepoch    loss  test accuracy   images/s\n",
              plan.loaders, plan.batch_size, feed.test.received());

  SoftmaxClassifier model;
  Tally total;
  double accuracy = 0;
  for (std::int64_t epoch = 1; epoch <= plan.epochs; ++epoch) {
    const Tally tally = train_epoch(model, feed.train, epoch, plan.epochs);
    total.add(tally);
    accuracy = percent_correct(model, test_set);
    std::printf("%5" PRId64 "  %6.4f  %12.2f%%  %9.0f\n", epoch, tally.loss / tally.samples,
                accuracy, tally.samples / tally.time.count());
  }

  const double seconds = total.time.count();
  std::printf("\nTest accuracy: %.2f%%\n", accuracy);
  std::printf("Throughput:    %.0f images/s, %.0f MB/s (%.0f images in %.2f s)\n",
              total.samples / seconds, total.bytes / seconds / 1e6, total.samples, seconds);
  std::printf("Receiving:     %.1f%% of that time, waits for the loaders included\n",
              100 * total.receiving / total.time);
}

}  // namespace
}  // namespace fashion_mnist

int main(int argc, char** argv) try {
  std::string domain_name;
  fashion_mnist::Plan plan;
  auto timeout = fashion_mnist::default_patience.count();

  CLI::App app("Fits a softmax classifier to batches from fashion_mnist_loader processes.");
  app.option_defaults()->always_capture_default();
  app.add_option("domain", domain_name, "The domain that the loaders open")->required();
  app.add_option("--loaders", plan.loaders, "How many loaders to wait for")
      ->check(CLI::Range(1, 64));
  app.add_option("--epochs", plan.epochs, "Passes over the training set")
      ->check(CLI::Range(1, 100'000));
  app.add_option("--batch-size", plan.batch_size, "Images in a batch")->check(CLI::Range(1, 4096));
  app.add_option("--timeout", timeout, "Seconds to wait for a batch")->check(CLI::Range(1, 86'400));
  CLI11_PARSE(app, argc, argv);

  fashion_mnist::train(domain_name, plan, std::chrono::seconds(timeout));
} catch (const std::exception& error) {
  return fashion_mnist::report_error("trainer", error);
}
