#pragma once

#include "engine/channel/channel_table.h"
#include "engine/owner/export_table.h"

namespace crossdock {

/// Makes the owner's end of a peer's target, and replies to the call. Called under the peer's lock. Throws if a ticket
/// doesn't allow the target.
void attach_owner_end(TargetEnds& ends, const ExportTable& exports, const ChannelTable& channels,
                      const IncomingCall& call, const AttachCall& arguments);

}  // namespace crossdock
