#pragma once

#include <memory>
#include <vector>

#include "engine/os/tcp_paths.h"
#include "engine/transport/stream.h"

namespace crossdock {

/// A stream over a non-blocking socket.
class SocketStream final : public Stream {
 public:
  explicit SocketStream(os::Fd socket) : socket_(std::move(socket)) {}
  /// Connects over the next of the paths that works.
  explicit SocketStream(const std::shared_ptr<os::TcpPaths>& paths);

  /// There is no socket while several paths are being tried.
  const os::Fd& socket() const { return socket_; }
  os::Fd release() { return std::move(socket_); }

  /// Sends the descriptors with the next byte.
  void attach(std::vector<os::Fd> descriptors) { unsent_descriptors_ = std::move(descriptors); }
  /// Where to put descriptors that arrive. By default they are closed.
  void collect_descriptors_in(std::vector<os::Fd>* list) { received_descriptors_ = list; }

  std::size_t send(std::span<const iovec> data) override;
  std::size_t receive(std::span<const iovec> buffers) override;
  os::Next await(bool sending, bool receiving) override;

 private:
  bool has_socket();

  os::Fd socket_;
  std::unique_ptr<os::PathRace> race_;
  std::vector<os::Fd> unsent_descriptors_;
  std::vector<os::Fd>* received_descriptors_ = nullptr;
};

}  // namespace crossdock
