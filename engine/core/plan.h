#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "engine/core/operation.h"

namespace crossdock {

/// Splits a transfer of confirmed tickets into one leg for each link and kind of local memory. Empty while a route is
/// being sought; throws if there is none. Called under the endpoint's lock.
Legs plan_data(Operation& operation);

/// Unset while a route is being sought; null if the owner must be asked to apply it.
std::optional<std::shared_ptr<const Leg>> plan_word(Operation& operation, const Operation::Word& word);

}  // namespace crossdock
