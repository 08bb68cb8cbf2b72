// SPDX-License-Identifier: Apache-2.0
// Checks that the other end of a connection belongs to this process's user.
//
// `SO_PEERCRED` is usually enough. But all the users that a user namespace does not map have the
// same id in that namespace, and gVisor answers with the caller's own credentials. In those cases
// each end sends its own socket as proof, and the receiver asks the kernel whether it owns that
// socket too. A proof is valid for one connection only, so its receiver cannot pass it on.
#pragma once

#include <sys/stat.h>

#include <span>
#include <string>

#include "tensorlease/core/fd.hpp"

namespace tensorlease::detail {

/// Returns whether this process can see two different users with the same id.
bool user_ids_can_mislead();

/// Throws `DomainError` if the other end has another user id.
void check_peer_id(const Fd& socket);
/// If user ids can mislead, throws `DomainError` unless the last descriptor that the other end sent
/// is that end's own socket, and belongs to this user.
void check_peer_proof(const Fd& socket, std::span<const Fd> received);

/// Returns whether this user owns the file at `path`. `file` is the result of `lstat` on that path.
bool is_own_file(const std::string& path, const struct stat& file);

}  // namespace tensorlease::detail
