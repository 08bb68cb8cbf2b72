// SPDX-License-Identifier: Apache-2.0
// tests/compatibility/pin wrote this from 0.1.0, commit 5669abf.
#include <tensorlease/catalog.hpp>

#include "checks.hpp"

void use_catalog_header() {
  using namespace tensorlease;
  {
    static_assert(sizeof(tensorlease::Catalog) > 0);
    using Entry [[maybe_unused]] = tensorlease::Catalog::Entry;
    {
      static_assert(sizeof(tensorlease::Catalog::Entry) > 0);
      static_assert(std::is_same_v<decltype(tensorlease::Catalog::Entry::version), std::uint64_t>);
      static_assert(std::is_same_v<decltype(tensorlease::Catalog::Entry::message), tensorlease::Message>);
      (void)tensorlease::Catalog::Entry{value<std::uint64_t>(), value<tensorlease::Message>()};
      (void)tensorlease::Catalog::Entry{.version = value<std::uint64_t>(), .message = value<tensorlease::Message>()};
    }
    CALL((tensorlease::Catalog(value<const tensorlease::Catalog &>())), tensorlease::Catalog);
    CALL((value<tensorlease::Catalog&>().operator=(value<const tensorlease::Catalog &>())), tensorlease::Catalog &);
    CALL((value<const tensorlease::Catalog&>().publish(value<std::string_view>(), value<const tensorlease::Message &>())), std::uint64_t);
    CALL((value<const tensorlease::Catalog&>().get(value<std::string_view>())), std::optional<Entry>);
    CALL((value<const tensorlease::Catalog&>().wait(value<std::string_view>())), std::optional<Entry>);
    CALL((value<const tensorlease::Catalog&>().wait(value<std::string_view>(), {value<std::uint64_t>()})), std::optional<Entry>);
    CALL((value<const tensorlease::Catalog&>().wait(value<std::string_view>(), {value<std::uint64_t>()}, value<tensorlease::Timeout>())), std::optional<Entry>);
    CALL((value<const tensorlease::Catalog&>().version(value<std::string_view>())), std::uint64_t);
    CALL((value<const tensorlease::Catalog&>().names()), std::vector<std::string>);
    CALL((value<const tensorlease::Catalog&>().remove(value<std::string_view>())), bool);
  }
}
