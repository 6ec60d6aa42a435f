#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "engine/initiator/peer_transfer.h"

namespace crossdock {

/// Splits a transfer of confirmed tickets into one sub_transfer for each link and kind of local memory. Empty while a
/// route is being sought; throws if there is none. Called under the endpoint's lock.
SubTransfers plan_data(TransferState& operation);

/// Unset while a route is being sought; null if the owner must be asked to apply it.
std::optional<std::shared_ptr<const SubTransfer>> plan_word(TransferState& operation, const TransferState::Word& word);

}  // namespace crossdock
