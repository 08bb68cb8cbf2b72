// SPDX-License-Identifier: Apache-2.0
// Includes the whole interface for host tensors.
#pragma once

#include <chrono>

#include "tensorlease/cache.hpp"
#include "tensorlease/catalog.hpp"
#include "tensorlease/domain.hpp"
#include "tensorlease/dtype.hpp"
#include "tensorlease/error.hpp"
#include "tensorlease/message.hpp"
#include "tensorlease/options.hpp"
#include "tensorlease/queue.hpp"
#include "tensorlease/stats.hpp"
#include "tensorlease/storage.hpp"
#include "tensorlease/task.hpp"
#include "tensorlease/tensor.hpp"
#include "tensorlease/ticket.hpp"
#include "tensorlease/topic.hpp"

// This lets `queue.receive(5s)` compile after this one include. The suffixes are reserved to the
// standard library, so they collide with nothing. The narrower headers leave them out.
using namespace std::chrono_literals;  // NOLINT(google-global-names-in-headers)
