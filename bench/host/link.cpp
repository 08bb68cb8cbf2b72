// SPDX-License-Identifier: Apache-2.0
// This file implements `Link` with tensorlease's queues, and with bare shared cache lines.
#include "host/link.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "host/stamp.hpp"

namespace bench {
namespace {

class TensorleaseLink final : public Link {
 public:
  TensorleaseLink(const std::string& domain, End end, std::int64_t bytes, Waiting waiting)
      : domain_(tensorlease::Domain::open(domain)),
        out_(domain_.queue(outgoing(end), {.capacity = link_capacity})),
        in_(domain_.queue(incoming(end), {.capacity = link_capacity})),
        bytes_(bytes),
        waiting_(waiting) {}

  void send(std::int64_t stamp) override {
    out_.send({{tensor_name, stamped(domain_, bytes_, stamp)}});
  }

  std::int64_t receive() override {
    for (;;) {
      const auto message = waiting_ == Waiting::poll ? in_.try_receive() : in_.receive();
      if (message) return stamp_of(message->at(tensor_name));
    }
  }

 private:
  tensorlease::Domain domain_;
  tensorlease::Queue out_;
  tensorlease::Queue in_;
  std::int64_t bytes_;
  Waiting waiting_;
};

class BareLink final : public Link {
 public:
  BareLink(Lines& lines, End end, Waiting waiting)
      : out_(end == End::near ? lines.ping : lines.pong),
        in_(end == End::near ? lines.pong : lines.ping),
        waiting_(waiting) {}

  void send(std::int64_t stamp) override {
    // The release store of `count` publishes the stamp.
    out_.stamp.store(stamp, std::memory_order_relaxed);
    // This store pairs with the acquire load in `receive`.
    out_.count.store(++sent_, std::memory_order_release);
    if (waiting_ == Waiting::sleep) futex(out_, FUTEX_WAKE, 1);
  }

  std::int64_t receive() override {
    while (in_.count.load(std::memory_order_acquire) == received_) {
      if (waiting_ == Waiting::sleep) futex(in_, FUTEX_WAIT, received_);
    }
    ++received_;
    return in_.stamp.load(std::memory_order_relaxed);
  }

 private:
  static void futex(Lines::Line& line, int operation, std::uint32_t value) {
    syscall(SYS_futex, &line.count, operation, value, nullptr, nullptr, 0);
  }

  Lines::Line& out_;
  Lines::Line& in_;
  Waiting waiting_;
  std::uint32_t sent_ = 0;
  std::uint32_t received_ = 0;
};

}  // namespace

std::unique_ptr<Link> tensorlease_link(const std::string& domain, End end, std::int64_t bytes,
                                       Waiting waiting) {
  return std::make_unique<TensorleaseLink>(domain, end, bytes, waiting);
}

std::unique_ptr<Link> bare_link(Lines& lines, End end, Waiting waiting) {
  return std::make_unique<BareLink>(lines, end, waiting);
}

}  // namespace bench
