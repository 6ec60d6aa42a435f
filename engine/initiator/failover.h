#pragma once

// Keeps a failed write from landing on top of a later one. While any message of ours that changes the peer's memory
// is unaccounted for, new writes and atomics wait, whatever their route. Called under the endpoint's lock.

namespace crossdock {

struct PeerState;

/// Something was sent whose answer will not be awaited.
void owe_fence(PeerState& peer);

/// Gives up all connections and rails to the peer. What they carried is sent again once the peer has confirmed that
/// they are closed.
void interrupt_links(PeerState& peer);

/// Whether no fence is owed. If one is, asks the peer for it; its links and transfers are resumed at the answer.
bool fenced(PeerState& peer);

/// As `fenced`, and no slice of a failed write is still on its way.
bool writes_settled(PeerState& peer);

}  // namespace crossdock
