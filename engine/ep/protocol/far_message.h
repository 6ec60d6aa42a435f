#pragma once

// Sending to a rank of another node, by the calls of crossdock/device.h.

#include "engine/ep/protocol/rank_state.h"

namespace crossdock::ep {

/// One write from this rank's relay to a peer's, and the flag that announces it there.
struct FarMessage {
  int sender;
  int receiver;
  int flags;   ///< The index of rank 0's flag for the chunk, in any ChunkFlags.
  u64 window;  ///< What the flag must rise to.
  std::int64_t source_offset;
  std::int64_t target_offset;
  std::int64_t nbytes;
};

/// Returns false if the proxy has taken no commands for the timeout. Call `wake_proxy` afterwards.
///
/// A signal is added to, so the put carries the difference from the flag's last value. If the flag's place has carried
/// nothing to that rank for a long time, that is more than one put can add, and empty puts bring the rest. The bytes go
/// with the last put, because after a failed write the proxy takes a put's value in the flag as proof of its bytes.
template <class WakeProxy>
CROSSDOCK_DEVICE bool put_message(RankState& state, const FarMessage& message, const WakeProxy& wake_proxy) {
  u64& raised = state.raised_flags[message.flags + message.receiver];
  u64 rest = message.window - raised;
  raised = message.window;
  CROSSDOCK_ROLLED
  for (;;) {
    const u64 add = rest < device::protocol::kMaxAdd ? rest : device::protocol::kMaxAdd;
    const u64 nbytes = add == rest ? static_cast<u64>(message.nbytes) : 0;
    if (!device::put_signal(device::Thread(), {&state.channel}, static_cast<u64>(message.receiver),
                            static_cast<u64>(message.source_offset), static_cast<u64>(message.target_offset), nbytes,
                            static_cast<u64>(message.flags) + static_cast<u64>(message.sender), add)) {
      return false;
    }
    rest -= add;
    if (rest == 0) return true;
    wake_proxy();
  }
}

}  // namespace crossdock::ep
