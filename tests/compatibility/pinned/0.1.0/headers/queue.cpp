// SPDX-License-Identifier: Apache-2.0
// tests/compatibility/pin wrote this from 0.1.0, commit 5669abf.
#include <tensorlease/queue.hpp>

#include "checks.hpp"

void use_queue_header() {
  using namespace tensorlease;
  {
    static_assert(sizeof(tensorlease::QueueOptions) > 0);
    static_assert(std::is_same_v<decltype(tensorlease::QueueOptions::capacity), std::optional<std::size_t>>);
    static_assert(std::is_same_v<decltype(tensorlease::QueueOptions::senders), std::optional<std::size_t>>);
    static_assert(std::is_same_v<decltype(tensorlease::QueueOptions::temporary), std::optional<bool>>);
    (void)tensorlease::QueueOptions{value<std::optional<std::size_t>>(), value<std::optional<std::size_t>>(), value<std::optional<bool>>()};
    (void)tensorlease::QueueOptions{.capacity = value<std::optional<std::size_t>>(), .senders = value<std::optional<std::size_t>>(), .temporary = value<std::optional<bool>>()};
  }
  {
    static_assert(sizeof(tensorlease::Queue) > 0);
    { constexpr const std::size_t expected = std::size_t{1} << 24;
      static_assert(std::is_same_v<decltype(tensorlease::Queue::max_capacity), decltype(expected)>);
      static_assert(tensorlease::Queue::max_capacity == expected); }
    { constexpr const std::size_t expected = std::numeric_limits<std::size_t>::max();
      static_assert(std::is_same_v<decltype(tensorlease::Queue::unbounded), decltype(expected)>);
      static_assert(tensorlease::Queue::unbounded == expected); }
    CALL((tensorlease::Queue(value<const tensorlease::Queue &>())), tensorlease::Queue);
    CALL((value<tensorlease::Queue&>().operator=(value<const tensorlease::Queue &>())), tensorlease::Queue &);
    CALL((value<const tensorlease::Queue&>().send(value<const tensorlease::Message &>())), void);
    CALL((value<const tensorlease::Queue&>().send(value<const tensorlease::Message &>(), value<tensorlease::Timeout>())), bool);
    CALL((value<const tensorlease::Queue&>().try_send(value<const tensorlease::Message &>())), bool);
    CALL((value<const tensorlease::Queue&>().receive()), std::optional<Message>);
    CALL((value<const tensorlease::Queue&>().receive(value<tensorlease::Timeout>())), std::optional<Message>);
    CALL((value<const tensorlease::Queue&>().try_receive()), std::optional<Message>);
    CALL((value<const tensorlease::Queue&>().close()), void);
    CALL((value<const tensorlease::Queue&>().ended()), bool);
    CALL((value<const tensorlease::Queue&>().begin_sending()), void);
    CALL((value<const tensorlease::Queue&>().finish_sending()), void);
    CALL((value<const tensorlease::Queue&>().name()), const std::string &);
    static_assert(noexcept(value<const tensorlease::Queue&>().name()));
    CALL((value<const tensorlease::Queue&>().capacity()), std::size_t);
    static_assert(noexcept(value<const tensorlease::Queue&>().capacity()));
    CALL((value<const tensorlease::Queue&>().size()), std::size_t);
  }
}
