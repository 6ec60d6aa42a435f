#pragma once

#include <optional>

#include "bindings/nixl/spans.h"
#include "engine/os/system.h"

namespace crossdock::nixl {

/// A request. It may be posted again once it has ended. One thread at a time uses it.
///
/// If a range that it uses is deregistered, on either side, it goes on through any others that cover its descriptors.
class Prepared final : public Request {
 public:
  Prepared(Endpoint& endpoint, const Registry& registry, Plan plan, Peer peer);

  Status post(Operation operation, std::optional<std::string> notification);
  Status status();
  /// Never waits for the peer. From then on, nothing touches this side's memory.
  void cancel();

  Instant last_checked;

 private:
  bool avoid_dropped();
  void start();
  Status recover(const Error& error);
  void probe();

  Endpoint& endpoint_;
  const Registry& registry_;
  Plan plan_;
  Peer peer_;
  std::pair<Span, RemoteSpan> spans_;

  Operation operation_ = Operation::read;
  std::optional<std::string> notification_;
  std::uint64_t newest_ = 0;  ///< When it was posted. A later range may be other memory at the same address.
  std::optional<Transfer> transfer_;
  /// A refusal doesn't say which ticket has been revoked, so a byte is read through each that has a substitute.
  std::vector<std::pair<std::shared_ptr<Opened>, Transfer>> probes_;
  Status outcome_ = Status::not_posted;
};

}  // namespace crossdock::nixl
