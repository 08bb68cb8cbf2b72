// SPDX-License-Identifier: Apache-2.0
// The ways in which an attempt at a task ends.
#include "tensorlease/task.hpp"

#include "queue/queue_state.hpp"
#include "tensorlease/ipc/redelivery.hpp"

namespace tensorlease {

Task& Task::operator=(Task&& other) noexcept {
  Task replaced(std::move(other));
  std::swap(queue_, replaced.queue_);
  std::swap(lease_, replaced.lease_);
  std::swap(message_, replaced.message_);
  return *this;
}

Task::~Task() {
  if (queue_) queue_->abandon(lease_, lease_.attempt);
}

void Task::finish() noexcept {
  if (const auto queue = std::exchange(queue_, nullptr)) queue->finish(lease_);
}

void detail::Redelivery::give_back(Task task) noexcept {
  if (const auto queue = std::exchange(task.queue_, nullptr)) {
    queue->abandon(task.lease_, task.lease_.attempt - 1);
  }
}

}  // namespace tensorlease
