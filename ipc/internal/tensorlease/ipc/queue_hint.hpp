// SPDX-License-Identifier: Apache-2.0
// For language bindings, whose finalizers must not wait. No part of the stable API.
#pragma once

#include <string_view>

#include "tensorlease/domain.hpp"

namespace tensorlease::detail {

/// Whether `Domain::find_queue` is worth calling. It takes no lock, and is never false of a queue
/// that exists throughout.
TENSORLEASE_API bool may_have_queue(const Domain& domain, std::string_view name) noexcept;

}  // namespace tensorlease::detail
