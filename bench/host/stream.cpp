// SPDX-License-Identifier: Apache-2.0
// These cases compare a stream of image batches with memset, and with a new file for each batch.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>

#include "host/cases.hpp"
#include "host/pair.hpp"
#include "host/stamp.hpp"
#include "support/descriptor.hpp"
#include "support/shared.hpp"

namespace bench {
namespace {

constexpr const char* memset_case = "stream-vs-memset";
constexpr const char* fresh_case = "stream-vs-fresh-file";
constexpr std::size_t rounds = 9;
constexpr std::size_t recycled_batches = 100;
constexpr std::size_t fresh_batches = 8;
constexpr std::size_t queue_capacity = 2;
constexpr std::array<std::int64_t, 4> shape = {64, 3, 224, 224};
constexpr std::size_t batch_bytes = shape[0] * shape[1] * shape[2] * shape[3] * sizeof(float);

unsigned char filling(std::size_t batch) { return static_cast<unsigned char>(batch + 1); }

void fill(void* data, std::size_t batch) { std::memset(data, filling(batch), batch_bytes); }

void check_filled(const void* data, std::size_t batch) {
  const auto* bytes = static_cast<const unsigned char*>(data);
  check(bytes[0] == filling(batch) && bytes[batch_bytes - 1] == filling(batch),
        "a batch arrived with the wrong contents");
}

double gigabytes_per_second(std::size_t batches, std::int64_t start_ns) {
  return static_cast<double>(batches * batch_bytes) / static_cast<double>(now_ns() - start_ns);
}

/// Calls `step` for each batch, and returns the rate in GB/s. The clock stops when the other end
/// has finished too.
template <typename Step>
double time_stream(std::size_t batches, const Barrier& finished, Step step) {
  const std::int64_t start = now_ns();
  for (std::size_t batch = 0; batch < batches; ++batch) step(batch);
  finished.wait();
  return gigabytes_per_second(batches, start);
}

/// Streams batches through a tensorlease queue, and times the same writes without the queue.
class Recycled {
 public:
  explicit Recycled(const std::string& domain)
      : domain_(tensorlease::Domain::open(domain)),
        queue_(domain_.queue("batches", {.capacity = queue_capacity})) {}

  [[nodiscard]] tensorlease::Backing backing() const { return domain_.stats().backing; }

  void produce(std::size_t batch) {
    const auto tensor = allocate();
    fill(tensor.data(), batch);
    queue_.send({{tensor_name, tensor}});
    addresses_.at(batch) = tensor.data();
  }

  void consume(std::size_t batch) const {
    check_filled(next_message(queue_).at(tensor_name).data(), batch);
  }

  /// Returns the rate of memset alone. It allocates as many storages as the last stream used, and
  /// fills them in the same order, so that the caches help both sides alike.
  [[nodiscard]] double time_memset() const {
    std::vector<void*> distinct;
    std::vector<tensorlease::Tensor> held;
    std::vector<void*> targets;
    for (void* address : addresses_) {
      const auto index = std::ranges::find(distinct, address) - distinct.begin();
      if (index == std::ssize(distinct)) {
        distinct.push_back(address);
        held.push_back(allocate());
        fill(held.back().data(), 0);
      }
      targets.push_back(held[index].data());
    }
    const std::int64_t start = now_ns();
    for (std::size_t batch = 0; batch < targets.size(); ++batch) fill(targets[batch], batch);
    return gigabytes_per_second(targets.size(), start);
  }

 private:
  [[nodiscard]] tensorlease::Tensor allocate() const {
    return domain_.empty(shape, tensorlease::float32);
  }

  tensorlease::Domain domain_;
  tensorlease::Queue queue_;
  std::array<void*, recycled_batches> addresses_{};
};

/// This socket message is one byte with one descriptor attached. It can be sent or received into.
class FdMessage {
 public:
  FdMessage() {
    header_.msg_iov = &body_;
    header_.msg_iovlen = 1;
    header_.msg_control = control_.data();
    header_.msg_controllen = control_.size();
  }
  FdMessage(const FdMessage&) = delete;
  FdMessage& operator=(const FdMessage&) = delete;
  ~FdMessage() = default;

  void send(int socket, int file) {
    cmsghdr* rights = CMSG_FIRSTHDR(&header_);
    rights->cmsg_len = CMSG_LEN(sizeof file);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), &file, sizeof file);
    check_call(sendmsg(socket, &header_, 0) == 1, "sendmsg");
  }

  int receive(int socket) {
    check_call(recvmsg(socket, &header_, 0) == 1, "recvmsg");
    const cmsghdr* rights = CMSG_FIRSTHDR(&header_);
    int file = -1;
    if (rights != nullptr) std::memcpy(&file, CMSG_DATA(rights), sizeof file);
    return file;
  }

 private:
  char byte_ = 0;
  iovec body_{&byte_, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control_{};
  msghdr header_{};
};

void* map_batch(const Descriptor& file, int flags) {
  void* data = mmap(nullptr, batch_bytes, PROT_READ | PROT_WRITE, flags, file.get(), 0);
  check_call(data != MAP_FAILED, "mmap");
  return data;
}

void produce_fresh(int socket, tensorlease::Backing backing, bool populate, std::size_t batch) {
  const Descriptor file(backing == tensorlease::Backing::shm
                            ? open("/dev/shm", O_TMPFILE | O_RDWR, 0600)
                            : memfd_create("batch", 0),
                        "create a shared file");
  check_call(ftruncate(file.get(), batch_bytes) == 0, "ftruncate");
  void* data = map_batch(file, populate ? MAP_SHARED | MAP_POPULATE : MAP_SHARED);
  fill(data, batch);
  munmap(data, batch_bytes);
  FdMessage().send(socket, file.get());
}

void consume_fresh(int socket, std::size_t batch) {
  const Descriptor file(FdMessage().receive(socket), "receive a descriptor");
  void* data = map_batch(file, MAP_SHARED);
  check_filled(data, batch);
  munmap(data, batch_bytes);
}

Rows measure() {
  std::array<int, 2> sockets{};
  check_call(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets.data()) == 0, "socketpair");
  const Descriptor near_socket(sockets[0], "socketpair");
  const Descriptor far_socket(sockets[1], "socketpair");
  const Barrier finished(2);
  const std::string domain = unique_name();

  const auto rates = interleave_pair(rounds, [&](End end) -> std::vector<Side> {
    const bool producer = end == End::near;
    const auto recycled = std::make_shared<Recycled>(domain);
    const auto ours = [&finished, producer, recycled] {
      return time_stream(recycled_batches, finished, [&](std::size_t batch) {
        producer ? recycled->produce(batch) : recycled->consume(batch);
      });
    };
    const auto memset_alone = [=] { return producer ? recycled->time_memset() : 0; };
    const auto fresh = [&](bool populate) -> Side {
      return [&finished, &sockets, producer, populate, backing = recycled->backing()] {
        return time_stream(fresh_batches, finished, [&](std::size_t batch) {
          producer ? produce_fresh(sockets[0], backing, populate, batch)
                   : consume_fresh(sockets[1], batch);
        });
      };
    };
    return {ours, memset_alone, fresh(false), fresh(true)};
  });

  const auto row = [&](const char* name, double peer, const char* peer_name, double target) {
    return Row{name, "GB/s", rates[0], peer, peer_name, target, Better::higher};
  };
  Row fresh = row(fresh_case, std::max(rates[2], rates[3]), "fresh shm file", 10);
  fresh.references = {{"fresh, page by page", rates[2], "GB/s"},
                      {"fresh, MAP_POPULATE", rates[3], "GB/s"}};
  return {row(memset_case, rates[1], "memset", 0.9), fresh};
}

}  // namespace

Measurement stream() { return {{memset_case, fresh_case}, measure}; }

}  // namespace bench
