// SPDX-License-Identifier: Apache-2.0
// `PyDomain`, a handle that can be closed, and the conversions between it and `Domain`.
#pragma once

#include <nanobind/nanobind.h>

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "tensorlease/domain.hpp"
#include "tensorlease/error.hpp"

namespace tensorlease::python {

/// The contents of a `tensorlease.Domain`. Each call in progress borrows the handle, and whichever
/// is last of `close` and those calls drops it. There is no lock, so a fork finds none taken.
class PyDomain {
 public:
  explicit PyDomain(const Domain& domain) : domain_(domain), name_(domain.name()) {}
  /// Only an object that Python has not seen yet is moved.
  PyDomain(PyDomain&& other) noexcept
      : domain_(std::move(other.domain_)), name_(std::move(other.name_)) {}

  [[nodiscard]] const std::string& name() const noexcept { return name_; }
  [[nodiscard]] bool is_closed() const noexcept { return state_ % 2 == 0; }

  /// Returns null if the object is closed. Otherwise the caller must call `give_back`.
  const Domain* borrow() noexcept {
    for (std::uint64_t state = state_; state % 2 != 0;) {
      // NOLINTNEXTLINE(bugprone-unchecked-optional-access): an open object has its handle
      if (state_.compare_exchange_weak(state, state + 2)) return &*domain_;
    }
    return nullptr;
  }
  void give_back() noexcept {
    if (state_.fetch_sub(2) == 2) domain_.reset();
  }
  void close() noexcept {
    if (state_.fetch_and(~std::uint64_t{1}) == 1) domain_.reset();
  }

 private:
  std::optional<Domain> domain_;
  std::string name_;
  // This is twice the number of borrowers, plus 1 while the object is open.
  std::atomic<std::uint64_t> state_{1};
};

/// Borrows a `PyDomain`'s handle until it is destroyed.
class BorrowedDomain {
 public:
  explicit BorrowedDomain(PyDomain& owner) noexcept : owner_(owner), domain_(owner.borrow()) {}
  ~BorrowedDomain() {
    if (domain_ != nullptr) owner_.give_back();
  }
  BorrowedDomain(const BorrowedDomain&) = delete;
  BorrowedDomain& operator=(const BorrowedDomain&) = delete;

  explicit operator bool() const noexcept { return domain_ != nullptr; }
  /// Throws `DomainError` if the object was closed.
  [[nodiscard]] const Domain& get() const {
    if (domain_ == nullptr) throw_closed();
    return *domain_;
  }

 private:
  [[noreturn]] void throw_closed() const;

  PyDomain& owner_;
  const Domain* domain_;
};

}  // namespace tensorlease::python

/// Lets a binding take a `const Domain&` and return a `Domain`. A file that converted a `Domain`
/// without this caster would fail only at run time, so callbacks.hpp includes it for all.
template <>
struct nanobind::detail::type_caster<tensorlease::Domain> {
  using Value = tensorlease::Domain;
  using Owner = tensorlease::python::PyDomain;
  template <typename>
  using Cast = const Value&;
  static constexpr auto Name = const_name<Owner>();  // NOLINT(readability-identifier-naming)

  bool from_python(handle source, std::uint32_t flags, cleanup_list* cleanup) noexcept {
    make_caster<Owner> owner;
    if (!owner.from_python(source, flags, cleanup) || !owner.can_cast<Owner&>()) return false;
    borrowed_.emplace(owner.operator Owner&());
    return true;
  }
  static handle from_cpp(const Value& domain, rv_policy /*policy*/, cleanup_list* cleanup) {
    return make_caster<Owner>::from_cpp(Owner(domain), rv_policy::move, cleanup);
  }
  template <typename>
  static constexpr bool can_cast() {
    return true;
  }
  explicit operator const Value&() const { return borrowed_.value().get(); }

 private:
  std::optional<tensorlease::python::BorrowedDomain> borrowed_;
};
