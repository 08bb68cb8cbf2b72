// SPDX-License-Identifier: Apache-2.0
// Whether the other end of a connection is this process's user.
//
// `SO_PEERCRED` usually says. But every user that a user namespace does not map has the same id in
// it, and gVisor answers with the caller's own credentials. There each end sends its own socket as
// proof, and the kernel says whether the other end owns that. A proof serves for one connection
// only, so whoever is sent one cannot pass it on.
#pragma once

#include <sys/stat.h>

#include <span>
#include <string>

#include "tensorlease/core/fork_gate.hpp"

namespace tensorlease::detail {

/// Whether equal user ids leave open, for this process, that the users differ.
bool user_ids_can_mislead();

/// Gives a socket that is about to connect the unique name that makes it a proof.
void name_for_proof(const Fd& socket);

/// Throws `DomainError` if the other end has another user id.
void check_peer_id(const Fd& socket);
/// Where ids can mislead, throws `DomainError` unless the last descriptor that the other end sent
/// is its own socket, and belongs to this user.
void check_peer_proof(const Fd& socket, std::span<const Fd> received);

/// Whether this user owns the file at `path`, of which `file` is the `lstat`.
bool is_own_file(const std::string& path, const struct stat& file);

}  // namespace tensorlease::detail
