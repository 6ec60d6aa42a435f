#pragma once

// A NIXL transfer request, from `prepXfer` until `releaseReqH`.

#include <optional>

#include "bindings/nixl/descriptors.h"
#include "engine/os/system.h"

namespace crossdock::nixl {

/// A request may be posted again once it has ended. Only one thread at a time may use it.
///
/// If either side deregisters a range that the request uses, the request switches to other registered ranges that cover
/// the same descriptors.
class TransferRequest final : public Request {
 public:
  TransferRequest(Endpoint& endpoint, const Registry& registry, DescriptorGroups descriptors, Peer peer);

  Status post(Operation operation, std::optional<std::string> notification);
  Status status();
  /// Never waits for the peer. Once this returns, the request no longer touches local memory.
  void cancel();

  Instant last_checked;

 private:
  bool replace_dropped_ranges();
  void start();
  Status recover(const Error& error);
  void probe();

  Endpoint& endpoint_;
  const Registry& registry_;
  DescriptorGroups descriptors_;
  Peer peer_;
  std::pair<Span, RemoteSpan> spans_;

  Operation operation_ = Operation::read;
  std::optional<std::string> notification_;
  /// The registry's newest serial when the request was posted. A later range may be other memory at the same address.
  std::uint64_t newest_ = 0;
  std::optional<Transfer> transfer_;
  /// A refusal doesn't say which ticket has been revoked. To find out, the request reads one byte through each ticket
  /// whose range overlaps another.
  std::vector<std::pair<std::shared_ptr<RemoteRange>, Transfer>> probes_;
  Status outcome_ = Status::not_posted;
};

}  // namespace crossdock::nixl
