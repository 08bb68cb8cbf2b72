// SPDX-License-Identifier: Apache-2.0
// tests/compatibility/pin wrote this from 0.1.0, commit 5669abf.
#include <tensorlease/topic.hpp>

#include "checks.hpp"

void use_topic_header() {
  using namespace tensorlease;
  {
    static_assert(sizeof(tensorlease::TopicOptions) > 0);
    static_assert(std::is_same_v<decltype(tensorlease::TopicOptions::policy), std::optional<TopicPolicy>>);
    static_assert(std::is_same_v<decltype(tensorlease::TopicOptions::capacity), std::optional<std::size_t>>);
    static_assert(std::is_same_v<decltype(tensorlease::TopicOptions::senders), std::optional<std::size_t>>);
    static_assert(std::is_same_v<decltype(tensorlease::TopicOptions::temporary), std::optional<bool>>);
    (void)tensorlease::TopicOptions{value<std::optional<TopicPolicy>>(), value<std::optional<std::size_t>>(), value<std::optional<std::size_t>>(), value<std::optional<bool>>()};
    (void)tensorlease::TopicOptions{.policy = value<std::optional<TopicPolicy>>(), .capacity = value<std::optional<std::size_t>>(), .senders = value<std::optional<std::size_t>>(), .temporary = value<std::optional<bool>>()};
  }
  {
    static_assert(sizeof(tensorlease::Subscription) > 0);
    CALL((tensorlease::Subscription(value<const tensorlease::Subscription &>())), tensorlease::Subscription);
    CALL((value<tensorlease::Subscription&>().operator=(value<const tensorlease::Subscription &>())), tensorlease::Subscription &);
    CALL((value<const tensorlease::Subscription&>().receive()), std::optional<Message>);
    CALL((value<const tensorlease::Subscription&>().receive(value<tensorlease::Timeout>())), std::optional<Message>);
    CALL((value<const tensorlease::Subscription&>().try_receive()), std::optional<Message>);
    CALL((value<const tensorlease::Subscription&>().close()), void);
    static_assert(noexcept(value<const tensorlease::Subscription&>().close()));
    CALL((value<const tensorlease::Subscription&>().ended()), bool);
    CALL((value<const tensorlease::Subscription&>().size()), std::size_t);
  }
  {
    static_assert(sizeof(tensorlease::Topic) > 0);
    { constexpr const std::size_t expected = std::size_t{1} << 24;
      static_assert(std::is_same_v<decltype(tensorlease::Topic::max_capacity), decltype(expected)>);
      static_assert(tensorlease::Topic::max_capacity == expected); }
    { constexpr const std::size_t expected = 4096;
      static_assert(std::is_same_v<decltype(tensorlease::Topic::max_subscribers), decltype(expected)>);
      static_assert(tensorlease::Topic::max_subscribers == expected); }
    CALL((tensorlease::Topic(value<const tensorlease::Topic &>())), tensorlease::Topic);
    CALL((value<tensorlease::Topic&>().operator=(value<const tensorlease::Topic &>())), tensorlease::Topic &);
    CALL((value<const tensorlease::Topic&>().send(value<const tensorlease::Message &>())), void);
    CALL((value<const tensorlease::Topic&>().send(value<const tensorlease::Message &>(), value<tensorlease::Timeout>())), bool);
    CALL((value<const tensorlease::Topic&>().try_send(value<const tensorlease::Message &>())), bool);
    CALL((value<const tensorlease::Topic&>().subscribe()), tensorlease::Subscription);
    CALL((value<const tensorlease::Topic&>().subscribers()), std::size_t);
    CALL((value<const tensorlease::Topic&>().wait_for_subscribers({value<std::size_t>()})), bool);
    CALL((value<const tensorlease::Topic&>().wait_for_subscribers({value<std::size_t>()}, value<tensorlease::Timeout>())), bool);
    CALL((value<const tensorlease::Topic&>().close()), void);
    CALL((value<const tensorlease::Topic&>().begin_sending()), void);
    CALL((value<const tensorlease::Topic&>().finish_sending()), void);
    CALL((value<const tensorlease::Topic&>().name()), const std::string &);
    static_assert(noexcept(value<const tensorlease::Topic&>().name()));
    CALL((value<const tensorlease::Topic&>().policy()), tensorlease::TopicPolicy);
    static_assert(noexcept(value<const tensorlease::Topic&>().policy()));
    CALL((value<const tensorlease::Topic&>().capacity()), std::size_t);
    static_assert(noexcept(value<const tensorlease::Topic&>().capacity()));
  }
}
