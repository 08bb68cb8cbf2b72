// SPDX-License-Identifier: Apache-2.0
// These tests run the programs of the Fashion-MNIST example.
#include <gtest/gtest.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <list>
#include <sstream>
#include <string>
#include <vector>

#include "examples/data.hpp"
#include "examples/program.hpp"
#include "feed.hpp"
#include "support/checks.hpp"

namespace tensorlease::test {
namespace {

namespace fs = std::filesystem;
using fashion_mnist::Feed;
using fashion_mnist::Plan;

const std::string loader_program = example("fashion_mnist_loader");
const std::string trainer_program = example("fashion_mnist_trainer");
const std::string endless = "--epochs=100000";

/// This scratch folder holds a small, valid data set.
struct SmallData : ScratchFolder {
  SmallData() {
    write_samples(path(), "train", train, 301);
    write_samples(path(), "t10k", test, 5);
  }

  Samples train = random_samples(301);
  Samples test = random_samples(5);
  std::string images = path() + "/train-images-idx3-ubyte";
  std::string labels = path() + "/train-labels-idx1-ubyte";
};

/// Starts real loaders, takes the trainer's place, and checks the samples that arrive.
void expect_every_sample(const std::string& folder, const Plan& plan, const Samples& test,
                         const Samples& train) {
  const std::string domain = unique_name();
  std::list<Program> loaders;
  for (int i = 0; i < plan.loaders; ++i) {
    loaders.emplace_back(std::vector{loader_program, domain, folder});
  }
  Feed feed = Feed::open(domain, plan, wait_limit);
  EXPECT_EQ(count_arrivals(feed.test, test), std::vector(test.labels.size(), 1));
  EXPECT_EQ(count_arrivals(feed.train, train),
            std::vector(train.labels.size(), static_cast<int>(plan.epochs)));
  for (const Program& loader : loaders) EXPECT_EQ(loader.wait(), 0) << loader.errors();
}

void expect_failure(const Program& program, const std::vector<std::string>& words) {
  EXPECT_EQ(program.wait(), 1);
  EXPECT_TRUE(mentions(program.errors(), words));
}

void expect_refusal(const std::string& folder, const std::vector<std::string>& words) {
  expect_failure(Program({loader_program, unique_name(), folder}), words);
}

bool is_training(const Program& program) {
  return eventually([&] { return program.output().find("\n    1 ") != std::string::npos; });
}

double final_accuracy(const Program& demo) {
  EXPECT_EQ(demo.wait(), 0) << demo.errors();
  EXPECT_EQ(demo.errors(), "");
  const std::string output = demo.output();
  EXPECT_EQ(output.find_first_of("\r\033"), std::string::npos) << "terminal codes in a file";
  const std::string label = "Test accuracy: ";
  return std::stod(output.substr(output.find(label)).substr(label.size()));
}

TEST(SlowFashionMnist, EverySampleArrivesOnceAndUnchanged) {
  const Samples test = real_samples("t10k");
  const Samples train = real_samples("train");
  ASSERT_EQ(test.labels.size(), 10'000);
  ASSERT_EQ(train.labels.size(), 60'000);
  expect_every_sample(FASHION_MNIST_FOLDER, {.loaders = 2, .epochs = 1}, test, train);
}

TEST(FashionMnistLoader, SharesUnevenBatchesOnceEachEpoch) {
  const SmallData data;
  expect_every_sample(data.path(), {.loaders = 3, .epochs = 4, .batch_size = 7}, data.test,
                      data.train);
}

TEST(FashionMnistLoader, WaitsForTheTrainerEvenIfAllItsBatchesFitTheQueues) {
  const SmallData data;
  const auto domain = Domain::open(unique_name());
  const Program loader({loader_program, domain.name(), data.path()});
  ASSERT_TRUE(eventually([&] { return domain.find_queue("jobs").has_value(); }));
  EXPECT_EQ(domain.stats().members.size(), 2);
  EXPECT_FALSE(domain.find_queue("test"));

  Feed feed = Feed::open(domain.name(), {.loaders = 1, .epochs = 1}, wait_limit);
  ASSERT_EQ(loader.wait(), 0) << loader.errors();
  EXPECT_EQ(count_arrivals(feed.train, data.train), std::vector(301, 1));
}

TEST(FashionMnistLoader, RefusesABadFolder) {
  const SmallData data;
  expect_refusal(data.path() + "/absent\033[2J\n", {"/absent?[2J?' is not a folder"});
  expect_refusal(data.images, {data.images, "not a folder"});
  fs::remove(data.labels);
  expect_refusal(data.path(), {"found no " + data.labels});
  fs::create_directory(data.labels);
  expect_refusal(data.path(), {data.labels, "not a regular file"});
}

TEST(FashionMnistLoader, RefusesMalformedFiles) {
  const SmallData data;
  const auto refuses = [&](const std::string& path, const std::string& bytes, const char* fault) {
    write_samples(data.path(), "train", data.train, 2);
    write_file(path, bytes);
    expect_refusal(data.path(), {path, fault});
  };
  const std::string two_images(2 * 784, 'x');
  refuses(data.images, "", "header ends early");
  refuses(data.images, idx_header({2, 28, 28}).substr(0, 14), "header ends early");
  refuses(data.images, "<html>Not found</html>", "magic number");
  refuses(data.images, idx_header({2}) + "\1\2", "is 2049, not 2051");
  refuses(data.images, idx_header({0, 28, 28}), "no samples");
  refuses(data.images, idx_header({2, 56, 14}) + two_images, "56x14, not 28x28");
  refuses(data.images, idx_header({2, 28, 28}) + two_images.substr(1), "1567 of the 1568 bytes");
  refuses(data.images, idx_header({2, 28, 28}) + two_images + "x", "longer than the 1568 bytes");
  refuses(data.images, idx_header({0xffffffff, 28, 28}) + two_images, "of the 3367254359280");
  refuses(data.labels, idx_header({3}) + "\1\2\3", "3 labels for 2 images");
  refuses(data.labels, idx_header({2}) + "\1\12", "sample 1 has label 10");
}

TEST(FashionMnistLoader, RefusesDamagedGzip) {
  const SmallData data;
  const Program gzip({"gzip", "-c", data.images});
  ASSERT_EQ(gzip.wait(), 0);
  std::string packed = gzip.output();
  fs::remove(data.images);
  const std::string path = data.images + ".gz";

  for (const std::size_t size : {packed.size() / 2, packed.size() - 1}) {
    write_file(path, packed.substr(0, size));
    expect_refusal(data.path(), {path, "truncated"});
  }
  packed[packed.size() / 2] ^= 1;
  write_file(path, packed);
  expect_refusal(data.path(), {path, "damaged gzip"});
}

TEST(FashionMnistLoader, FailsWhenTheTrainerIsKilled) {
  const SmallData data;
  const std::string domain = unique_name();
  const Program loader({loader_program, domain, data.path()});
  const Program trainer({trainer_program, domain, "--loaders=1", endless});
  ASSERT_TRUE(is_training(trainer));
  kill(trainer.pid(), SIGKILL);
  expect_failure(loader, {"the trainer ended"});
}

TEST(FashionMnistTrainer, FailsWhenALoaderIsKilled) {
  const SmallData data;
  const std::string domain = unique_name();
  const Program trainer({trainer_program, domain, "--loaders=1", endless});
  const Program loader({loader_program, domain, data.path()});
  ASSERT_TRUE(is_training(trainer));
  kill(loader.pid(), SIGKILL);
  expect_failure(trainer, {"a loader ended early", "of 30100000 train samples"});
}

TEST(FashionMnistTrainer, FailsWhenALoaderNeverComes) {
  expect_failure(Program({trainer_program, unique_name(), "--timeout=1"}),
                 {"for 1 s", "has not started"});
}

TEST(SlowFashionMnist, OneEpochReachesTheAccuracyFloor) {
  if (sanitized) GTEST_SKIP() << "too slow with a sanitizer; FashionMnistDemo trains on a part";
  const Program demo({RUN_SCRIPT, PROGRAMS_FOLDER, FASHION_MNIST_FOLDER, "--epochs=1"});
  EXPECT_GT(final_accuracy(demo), 80);
  EXPECT_TRUE(mentions(demo.output(), {"test images 10000", "images/s", "60000 images in"}));
}

TEST(FashionMnistDemo, TwoAtOnceBothLearn) {
  const ScratchFolder folder;
  const Samples samples = real_samples("t10k");
  write_samples(folder.path(), "train", samples, 2000);
  write_samples(folder.path(), "t10k",
                {samples.images.substr(9500 * 784), samples.labels.substr(9500)}, 500);

  const std::vector<std::string> command{RUN_SCRIPT, PROGRAMS_FOLDER, folder.path(), "--epochs=2",
                                         "--batch-size=32"};
  const Program first(command);
  const Program second(command);
  EXPECT_GT(final_accuracy(first), 70);
  EXPECT_GT(final_accuracy(second), 70);
}

TEST(FashionMnistDemo, StopsWhenALoaderFails) {
  const ScratchFolder empty;
  const Program demo({RUN_SCRIPT, PROGRAMS_FOLDER, empty.path()});
  expect_failure(demo, {"found no", "a loader failed"});
  EXPECT_TRUE(demo.processes().empty());
}

TEST(FashionMnistDemo, StopsWhenALoaderIsKilledBeforeItOpensTheDomain) {
  const ScratchFolder programs;
  const std::string loader = programs.path() + "/fashion_mnist_loader";
  write_file(loader, "#!/bin/sh\nkill -KILL $$\n");
  fs::permissions(loader, fs::perms::owner_all);
  fs::create_symlink(trainer_program, programs.path() + "/fashion_mnist_trainer");

  const Program demo({RUN_SCRIPT, programs.path(), FASHION_MNIST_FOLDER});
  EXPECT_EQ(demo.wait(), 128 + SIGKILL);
  EXPECT_TRUE(mentions(demo.errors(), {"a loader was killed by SIGKILL"}));
  EXPECT_TRUE(demo.processes().empty());
}

TEST(FashionMnistDemo, StopsWhenALoaderIsKilledDuringTraining) {
  const SmallData data;
  const Program demo({RUN_SCRIPT, PROGRAMS_FOLDER, data.path(), endless});
  ASSERT_TRUE(is_training(demo));
  kill(demo.processes("fashion_mnist_l").at(0), SIGKILL);
  EXPECT_EQ(demo.wait(), 128 + SIGKILL);
  EXPECT_TRUE(mentions(demo.errors(), {"a loader was killed by SIGKILL"}));
  EXPECT_TRUE(demo.processes().empty());
}

TEST(FashionMnistDemo, CtrlCAndOtherSignalsLeaveNothingBehind) {
  const SmallData data;
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    const Program demo({RUN_SCRIPT, PROGRAMS_FOLDER, data.path(), endless});
    const auto domain_exists = [&] {
      std::ostringstream sockets;
      sockets << std::ifstream("/proc/net/unix").rdbuf();
      return sockets.str().find("fashion-mnist-" + std::to_string(demo.pid()) + "-") !=
             std::string::npos;
    };
    ASSERT_TRUE(is_training(demo));
    ASSERT_TRUE(domain_exists());

    // A terminal sends SIGINT to the whole process group.
    kill(signal == SIGINT ? -demo.pid() : demo.pid(), signal);
    EXPECT_EQ(demo.wait(), 128 + signal);
    EXPECT_EQ(demo.errors(), "");
    EXPECT_TRUE(demo.processes("fashion_mnist").empty());
    EXPECT_FALSE(domain_exists());
  }
}

}  // namespace
}  // namespace tensorlease::test
