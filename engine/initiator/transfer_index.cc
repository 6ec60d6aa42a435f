#include "engine/initiator/transfer_index.h"

#include <algorithm>

namespace crossdock {
namespace {

template <class Visitor>
void for_each_resource(const TransferState& operation, const Visitor& scope) {
  scope(operation.peer.get());
  for (const auto& region : operation.regions) scope(region.get());
  for (const auto& holding : operation.holdings) scope(holding.get());
  if (operation.word) scope(operation.word->holding.get());
}

}  // namespace

std::shared_ptr<TransferState> ActiveTransfers::remove(TransferState& operation) {
  if (operation.indexed) {
    for_each_resource(operation, [&](const void* resource) {
      const auto found = users_.find(resource);
      if (found != users_.end() && found->second.erase(&operation) > 0 && found->second.empty()) users_.erase(found);
    });
  }
  const auto position = operation.listed.value();
  std::shared_ptr<TransferState> removed = std::move(*position);
  list_.erase(position);
  return removed;
}

std::vector<std::shared_ptr<TransferState>> ActiveTransfers::users_of(const void* resource) {
  for (auto newest = list_.rbegin(); newest != list_.rend() && !std::exchange((*newest)->indexed, true); ++newest) {
    for_each_resource(**newest, [&](const void* used) { users_[used].insert(newest->get()); });
  }
  std::vector<std::shared_ptr<TransferState>> users;
  if (const auto found = users_.find(resource); found != users_.end()) {
    for (TransferState* user : found->second) users.push_back(user->shared_from_this());
  }
  std::ranges::sort(users, {}, &TransferState::number);
  return users;
}

}  // namespace crossdock
