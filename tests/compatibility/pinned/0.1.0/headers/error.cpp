// SPDX-License-Identifier: Apache-2.0
// tests/compatibility/pin wrote this from 0.1.0, commit 5669abf.
#include <tensorlease/error.hpp>

#include "checks.hpp"

void use_error_header() {
  using namespace tensorlease;
  {
    static_assert(sizeof(tensorlease::Error) > 0);
    static_assert(std::is_convertible_v<tensorlease::Error*, std::runtime_error*>);
    (void)tensorlease::Error("what went wrong").what();
  }
  {
    static_assert(sizeof(tensorlease::InvalidArgument) > 0);
    static_assert(std::is_convertible_v<tensorlease::InvalidArgument*, tensorlease::Error*>);
    (void)tensorlease::InvalidArgument("what went wrong").what();
  }
  {
    static_assert(sizeof(tensorlease::OutOfMemory) > 0);
    static_assert(std::is_convertible_v<tensorlease::OutOfMemory*, tensorlease::Error*>);
    (void)tensorlease::OutOfMemory("what went wrong").what();
  }
  {
    static_assert(sizeof(tensorlease::LimitError) > 0);
    static_assert(std::is_convertible_v<tensorlease::LimitError*, tensorlease::Error*>);
    (void)tensorlease::LimitError("what went wrong").what();
  }
  {
    static_assert(sizeof(tensorlease::TimeoutError) > 0);
    static_assert(std::is_convertible_v<tensorlease::TimeoutError*, tensorlease::Error*>);
    (void)tensorlease::TimeoutError("what went wrong").what();
  }
  {
    static_assert(sizeof(tensorlease::ClosedError) > 0);
    static_assert(std::is_convertible_v<tensorlease::ClosedError*, tensorlease::Error*>);
    (void)tensorlease::ClosedError("what went wrong").what();
  }
  {
    static_assert(sizeof(tensorlease::TicketError) > 0);
    static_assert(std::is_convertible_v<tensorlease::TicketError*, tensorlease::Error*>);
    (void)tensorlease::TicketError("what went wrong").what();
  }
  {
    static_assert(sizeof(tensorlease::DomainError) > 0);
    static_assert(std::is_convertible_v<tensorlease::DomainError*, tensorlease::Error*>);
    (void)tensorlease::DomainError("what went wrong").what();
  }
  {
    static_assert(sizeof(tensorlease::LeakError) > 0);
    static_assert(std::is_convertible_v<tensorlease::LeakError*, tensorlease::Error*>);
    (void)tensorlease::LeakError("what went wrong").what();
  }
  {
    static_assert(sizeof(tensorlease::DeviceError) > 0);
    static_assert(std::is_convertible_v<tensorlease::DeviceError*, tensorlease::Error*>);
    (void)tensorlease::DeviceError("what went wrong").what();
  }
  {
    static_assert(sizeof(tensorlease::NotExportable) > 0);
    static_assert(std::is_convertible_v<tensorlease::NotExportable*, tensorlease::DeviceError*>);
    (void)tensorlease::NotExportable("what went wrong").what();
  }
  {
    static_assert(sizeof(tensorlease::ProducerGone) > 0);
    static_assert(std::is_convertible_v<tensorlease::ProducerGone*, tensorlease::DeviceError*>);
    (void)tensorlease::ProducerGone("what went wrong").what();
  }
}
