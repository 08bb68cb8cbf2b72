// SPDX-License-Identifier: Apache-2.0
// tests/compatibility/pin wrote this from 0.1.0, commit 5669abf.
#include <tensorlease/storage.hpp>

#include "checks.hpp"

void use_storage_header() {
  using namespace tensorlease;
  {
    static_assert(sizeof(tensorlease::StorageId) > 0);
    static_assert(std::is_same_v<decltype(tensorlease::StorageId::slot), std::uint32_t>);
    static_assert(std::is_same_v<decltype(tensorlease::StorageId::generation), std::uint64_t>);
    CALL((value<tensorlease::StorageId>() == value<tensorlease::StorageId>()), bool);
    static_assert(noexcept(value<tensorlease::StorageId>() == value<tensorlease::StorageId>()));
    (void)tensorlease::StorageId{value<std::uint32_t>(), value<std::uint64_t>()};
    (void)tensorlease::StorageId{.slot = value<std::uint32_t>(), .generation = value<std::uint64_t>()};
  }
  {
    static_assert(sizeof(tensorlease::Storage) > 0);
    CALL((tensorlease::Storage()), tensorlease::Storage);
    static_assert(noexcept(tensorlease::Storage()));
    CALL((tensorlease::Storage(value<const tensorlease::Storage &>())), tensorlease::Storage);
    static_assert(noexcept(tensorlease::Storage(value<const tensorlease::Storage &>())));
    CALL((tensorlease::Storage(value<tensorlease::Storage &&>())), tensorlease::Storage);
    static_assert(noexcept(tensorlease::Storage(value<tensorlease::Storage &&>())));
    CALL((value<tensorlease::Storage&>().operator=(value<tensorlease::Storage>())), tensorlease::Storage &);
    static_assert(noexcept(value<tensorlease::Storage&>().operator=(value<tensorlease::Storage>())));
    CALL((value<const tensorlease::Storage&>().data()), std::byte *);
    CALL((value<const tensorlease::Storage&>().on_device()), bool);
    static_assert(noexcept(value<const tensorlease::Storage&>().on_device()));
    CALL((value<const tensorlease::Storage&>().size()), std::size_t);
    static_assert(noexcept(value<const tensorlease::Storage&>().size()));
    CALL((value<const tensorlease::Storage&>().id()), tensorlease::StorageId);
    static_assert(noexcept(value<const tensorlease::Storage&>().id()));
    CALL((static_cast<bool>(value<const tensorlease::Storage&>())), bool);
    static_assert(noexcept(static_cast<bool>(value<const tensorlease::Storage&>())));
    CALL((value<const tensorlease::Storage &>() == value<const tensorlease::Storage &>()), bool);
    static_assert(noexcept(value<const tensorlease::Storage &>() == value<const tensorlease::Storage &>()));
  }
}
