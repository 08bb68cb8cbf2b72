// SPDX-License-Identifier: Apache-2.0
// tests/compatibility/pin wrote this from 0.1.0, commit 5669abf.
#include <tensorlease/domain.hpp>

#include "checks.hpp"

void use_domain_header() {
  using namespace tensorlease;
  {
    static_assert(sizeof(tensorlease::Domain) > 0);
    CALL((tensorlease::Domain::open(value<std::string_view>())), tensorlease::Domain);
    CALL((tensorlease::Domain::open(value<std::string_view>(), value<const tensorlease::DomainOptions &>())), tensorlease::Domain);
    CALL((tensorlease::Domain::open_default()), tensorlease::Domain);
    CALL((tensorlease::Domain::join(value<std::string_view>())), tensorlease::Domain);
    CALL((tensorlease::Domain::join(value<std::string_view>(), value<tensorlease::Timeout>())), tensorlease::Domain);
    CALL((tensorlease::Domain::of(value<const tensorlease::Storage &>())), tensorlease::Domain);
    CALL((tensorlease::Domain(value<const tensorlease::Domain &>())), tensorlease::Domain);
    CALL((value<tensorlease::Domain&>().operator=(value<const tensorlease::Domain &>())), tensorlease::Domain &);
    CALL((value<const tensorlease::Domain&>().name()), const std::string &);
    static_assert(noexcept(value<const tensorlease::Domain&>().name()));
    CALL((value<const tensorlease::Domain&>().allocate({value<std::size_t>()})), tensorlease::Storage);
    CALL((value<const tensorlease::Domain&>().empty(value<tensorlease::Dims>(), value<tensorlease::DType>())), tensorlease::Tensor);
    CALL((value<const tensorlease::Domain&>().zeros(value<tensorlease::Dims>(), value<tensorlease::DType>())), tensorlease::Tensor);
    CALL((value<const tensorlease::Domain&>().copy(value<const void *>(), value<tensorlease::Dims>(), value<tensorlease::DType>())), tensorlease::Tensor);
    CALL((value<const tensorlease::Domain&>().copy(value<const void *>(), value<tensorlease::Dims>(), value<tensorlease::DType>(), value<tensorlease::Dims>())), tensorlease::Tensor);
    CALL((value<const tensorlease::Domain&>().copy(value<const tensorlease::Tensor &>())), tensorlease::Tensor);
    CALL((value<const tensorlease::Domain&>().queue(value<std::string_view>())), tensorlease::Queue);
    CALL((value<const tensorlease::Domain&>().queue(value<std::string_view>(), value<const tensorlease::QueueOptions &>())), tensorlease::Queue);
    CALL((value<const tensorlease::Domain&>().find_queue(value<std::string_view>())), std::optional<Queue>);
    CALL((value<const tensorlease::Domain&>().remove_queue(value<std::string_view>())), bool);
    CALL((value<const tensorlease::Domain&>().topic(value<std::string_view>())), tensorlease::Topic);
    CALL((value<const tensorlease::Domain&>().topic(value<std::string_view>(), value<const tensorlease::TopicOptions &>())), tensorlease::Topic);
    CALL((value<const tensorlease::Domain&>().find_topic(value<std::string_view>())), std::optional<Topic>);
    CALL((value<const tensorlease::Domain&>().remove_topic(value<std::string_view>())), bool);
    CALL((value<const tensorlease::Domain&>().catalog()), tensorlease::Catalog);
    CALL((value<const tensorlease::Domain&>().scope(value<std::string_view>())), tensorlease::Scope);
    CALL((value<const tensorlease::Domain&>().ticket(value<const tensorlease::Tensor &>())), std::string);
    CALL((value<const tensorlease::Domain&>().ticket(value<const tensorlease::Tensor &>(), value<const tensorlease::Scope &>())), std::string);
    CALL((value<const tensorlease::Domain&>().trim()), std::size_t);
    CALL((value<const tensorlease::Domain&>().stats()), tensorlease::Stats);
    CALL((value<const tensorlease::Domain&>().check_no_leaks()), void);
    CALL((value<const tensorlease::Domain&>().check_no_leaks(value<tensorlease::Timeout>())), void);
    CALL((value<const tensorlease::Domain &>() == value<const tensorlease::Domain &>()), bool);
    static_assert(noexcept(value<const tensorlease::Domain &>() == value<const tensorlease::Domain &>()));
  }
}
