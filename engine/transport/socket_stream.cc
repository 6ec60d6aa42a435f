#include "engine/transport/socket_stream.h"

#include <sys/epoll.h>

namespace crossdock {

SocketStream::SocketStream(const std::shared_ptr<os::TcpPaths>& paths) {
  if (paths->size() == 1) {
    socket_ = (*paths)[0].dial();
  } else {
    race_ = std::make_unique<os::PathRace>(paths);
  }
}

bool SocketStream::has_socket() {
  if (!race_) return true;
  socket_ = race_->poll();
  if (socket_) race_.reset();
  return !race_;
}

std::size_t SocketStream::send(std::span<const iovec> data) {
  const std::size_t sent = has_socket() ? os::send(socket_, data, unsent_descriptors_) : 0;
  if (sent > 0) unsent_descriptors_.clear();
  return sent;
}

std::size_t SocketStream::receive(std::span<const iovec> buffers) {
  return has_socket() ? os::receive(socket_, buffers, received_descriptors_) : 0;
}

// The race is polled, because a task can wait for only one descriptor in its life.
os::Next SocketStream::await(bool sending, bool receiving) {
  if (race_) return os::Next::at(Clock::now() + poll_interval(Clock::now() - race_->began()));
  return {.fd = socket_.get(), .events = (sending ? EPOLLOUT : 0U) | (receiving ? EPOLLIN : 0U)};
}

}  // namespace crossdock
