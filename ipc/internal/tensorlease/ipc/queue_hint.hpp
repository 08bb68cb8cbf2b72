// SPDX-License-Identifier: Apache-2.0
// A check for language bindings, whose finalizers must not wait. It is no part of the stable API.
#pragma once

#include <string_view>

#include "tensorlease/domain.hpp"

namespace tensorlease::detail {

/// Returns whether `Domain::find_queue` is worth calling. This check takes no lock, and never
/// returns false for a queue that exists throughout the call.
TENSORLEASE_API bool may_have_queue(const Domain& domain, std::string_view name) noexcept;

}  // namespace tensorlease::detail
