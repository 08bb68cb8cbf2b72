// SPDX-License-Identifier: Apache-2.0
// Converts statistics to and from the form in which they cross the control socket.
#pragma once

#include "control.pb.h"
#include "tensorlease/ipc/loader_stats.hpp"
#include "tensorlease/stats.hpp"

namespace tensorlease::detail {

proto::EncodedStats encode_stats(const Stats& stats);
proto::EncodedStats encode_loader_stats(const std::vector<LoaderStats>& loaders);
/// Throws `DomainError` unless the values fit the fields of `Stats` exactly.
Stats decode_stats(const proto::EncodedStats& encoded);

}  // namespace tensorlease::detail
