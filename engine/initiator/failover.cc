#include "engine/initiator/failover.h"

#include "engine/endpoint/engine.h"

namespace crossdock {

void owe_fence(PeerState& peer) { ++peer.fences_owed; }

void interrupt_links(PeerState& peer) {
  bool in_flight = false;
  for (const auto& [key, link] : peer.links) {
    if (!link->interrupt()) continue;
    ++peer.core->meter.of(link->transport()).failovers;
    in_flight = true;
  }
  if (!in_flight) return;
  peer.core->meter.count_failover();
  peer.stale_epoch = std::exchange(peer.epoch, peer.core->next_number());
  owe_fence(peer);
  peer.core->transfers.stir(peer);
}

bool fenced(PeerState& peer) {
  if (peer.fences_done == peer.fences_owed) return true;
  if (std::exchange(peer.fencing, true)) return false;
  peer.calls.call(CallKind::fence, Writer().put(peer.stale_epoch).take(),
                  [&peer, owed = peer.fences_owed](const Answer& answer) {
                    peer.fencing = false;
                    if (!answer.error) peer.fences_done = owed;
                    peer.core->transfers.stir(peer);
                    peer.core->defer([alive = peer.shared_from_this()] { resume_links(*alive); });
                  });
  return false;
}

bool writes_settled(PeerState& peer) { return fenced(peer) && peer.stray_writes == 0; }

}  // namespace crossdock
