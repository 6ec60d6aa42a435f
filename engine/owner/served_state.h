#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/control/peer_state.h"
#include "engine/owner/gpu_call.h"

namespace crossdock {

/// Answers peers' calls. Used under the endpoint's lock.
class Service {
 public:
  explicit Service(Core& core);

  /// Throws Malformed if the peer breaks the protocol.
  void on_call(const std::shared_ptr<Session>& session, Reader& in);
  /// Tells those who may have mapped the buffer that it has gone.
  void buffer_dropped(BufferId buffer);
  void clear() { pending_.clear(); }

 private:
  /// Tried until it gives the answer's body, or throws its error.
  using Attempt = std::function<std::optional<std::string>()>;

  struct Pending {
    std::shared_ptr<Session> session;
    std::uint64_t number;
    bool ordered;
    Attempt attempt;
  };

  bool is_new(const std::shared_ptr<Session>& session, std::uint64_t number, std::uint64_t floor);
  Attempt begin(const std::shared_ptr<Session>& session, CallKind kind, std::uint64_t number, Reader& in);
  Attempt open(const std::shared_ptr<Session>& session, Reader& in);
  void describe(const std::shared_ptr<Session>& session, std::uint64_t number, Reader& in);
  void rail(const std::shared_ptr<Session>& session, std::uint64_t number, Reader& in);
  /// For what may block. The function runs without the lock.
  void answer_from(os::Executor& executor, const std::shared_ptr<Session>& session, std::uint64_t number,
                   std::function<MemoryHandle()> work);
  Attempt drain(PeerState& peer, Reader& in);
  Attempt atomic(Reader& in);
  Attempt fence(PeerState& peer, std::uint64_t number, Reader& in);
  /// Pending calls are tried again when it has finished.
  std::shared_ptr<GpuCall> start_gpu_call(GpuCall::Poll poll);
  static bool try_to_answer(Pending& call);
  os::Next poll();

  Core& core_;
  std::vector<Pending> pending_;
  Instant last_pending_;
  std::shared_ptr<os::Task> poller_;
};

}  // namespace crossdock
