// SPDX-License-Identifier: Apache-2.0
// tests/compatibility/pin wrote this from 0.1.0, commit 5669abf.
#include <tensorlease/message.hpp>

#include "checks.hpp"

void use_message_header() {
  using namespace tensorlease;
  {
    static_assert(sizeof(tensorlease::Message) > 0);
    using Entry [[maybe_unused]] = tensorlease::Message::Entry;
    {
      static_assert(sizeof(tensorlease::Message::Entry) > 0);
      static_assert(std::is_same_v<decltype(tensorlease::Message::Entry::name), std::string>);
      static_assert(std::is_same_v<decltype(tensorlease::Message::Entry::tensor), tensorlease::Tensor>);
      (void)tensorlease::Message::Entry{value<std::string>(), value<tensorlease::Tensor>()};
      (void)tensorlease::Message::Entry{.name = value<std::string>(), .tensor = value<tensorlease::Tensor>()};
    }
    CALL((tensorlease::Message()), tensorlease::Message);
    static_assert(noexcept(tensorlease::Message()));
    CALL((tensorlease::Message(value<std::initializer_list<Entry>>())), tensorlease::Message);
    CALL((tensorlease::Message(value<std::initializer_list<Entry>>(), value<std::string>())), tensorlease::Message);
    CALL((value<tensorlease::Message&>().add(value<std::string>(), value<tensorlease::Tensor>())), void);
    CALL((value<tensorlease::Message&>().set_payload(value<std::string>())), void);
    CALL((value<const tensorlease::Message&>().at(value<std::string_view>())), const tensorlease::Tensor &);
    CALL((value<const tensorlease::Message&>().find(value<std::string_view>())), const tensorlease::Tensor *);
    static_assert(noexcept(value<const tensorlease::Message&>().find(value<std::string_view>())));
    CALL((value<const tensorlease::Message&>().payload()), std::string_view);
    CALL((value<const tensorlease::Message&>().size()), std::size_t);
    static_assert(noexcept(value<const tensorlease::Message&>().size()));
    CALL((value<const tensorlease::Message&>().begin()), std::vector<tensorlease::Message::Entry>::const_iterator);
    static_assert(noexcept(value<const tensorlease::Message&>().begin()));
    CALL((value<const tensorlease::Message&>().end()), std::vector<tensorlease::Message::Entry>::const_iterator);
    static_assert(noexcept(value<const tensorlease::Message&>().end()));
  }
}
