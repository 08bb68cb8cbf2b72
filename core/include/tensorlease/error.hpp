// SPDX-License-Identifier: Apache-2.0
// The exceptions that the library throws.
#pragma once

#include <stdexcept>

#include "tensorlease/export.hpp"

namespace tensorlease {

/// The base of every error. Messages name the operation, the object and the numbers.
class TENSORLEASE_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An argument or an environment variable is wrong. Nothing was changed.
class TENSORLEASE_API InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// Shared memory is exhausted. The message says how much was requested, how much is free and who
/// holds the rest.
class TENSORLEASE_API OutOfMemory : public Error {
 public:
  using Error::Error;
};

/// A stated limit other than memory was reached: members, storages, names, senders or
/// subscribers.
class TENSORLEASE_API LimitError : public Error {
 public:
  using Error::Error;
};

/// A call ran out of time, and its result cannot express that.
class TENSORLEASE_API TimeoutError : public Error {
 public:
  using Error::Error;
};

/// A message was sent to a queue or a topic whose stream has ended.
class TENSORLEASE_API ClosedError : public Error {
 public:
  using Error::Error;
};

/// A ticket is damaged, already redeemed, revoked, or from a domain that has ended.
class TENSORLEASE_API TicketError : public Error {
 public:
  using Error::Error;
};

/// A domain cannot be created, joined or used: it is absent, belongs to another user, has another
/// layout version, or the system refused a resource.
class TENSORLEASE_API DomainError : public Error {
 public:
  using Error::Error;
};

/// `Domain::check_no_leaks` found storages still held. The message says who holds what.
class TENSORLEASE_API LeakError : public Error {
 public:
  using Error::Error;
};

/// A GPU cannot be used: there is no driver, the device is hidden, the process was forked after
/// CUDA was initialised, or a driver call failed.
class TENSORLEASE_API DeviceError : public Error {
 public:
  using Error::Error;
};

/// Device memory is of a kind that the driver cannot share. A copy of the memory can be shared.
class TENSORLEASE_API NotExportable : public DeviceError {
 public:
  using DeviceError::DeviceError;
};

/// A device tensor's memory ended with its producer, or a sender died before its work was done.
class TENSORLEASE_API ProducerGone : public DeviceError {
 public:
  using DeviceError::DeviceError;
};

}  // namespace tensorlease
