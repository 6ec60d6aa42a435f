#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "engine/os/fd.h"
#include "engine/wire/control_frames.h"

namespace crossdock {

/// The other side speaks another version of the protocol.
class WrongVersion : public Error {
 public:
  explicit WrongVersion(std::uint32_t theirs);
};

struct Frame {
  FrameKind kind;
  Reader body;  ///< Valid until the next `receive`.
  std::vector<os::Fd> descriptors;
};

/// Control frames over a socket. Never blocks; throws once the connection has ended.
class FramedStream {
 public:
  explicit FramedStream(os::Fd socket) : socket_(std::move(socket)) {}

  const os::Fd& socket() const { return socket_; }
  os::Fd release() { return std::move(socket_); }

  void queue(std::string bytes, std::vector<os::Fd> descriptors = {});
  void flush();
  std::size_t backlog() const { return backlog_; }
  /// How many bytes have come in all, and whether some are not yet part of a frame that `receive` has returned.
  std::uint64_t bytes_received() const { return bytes_received_; }
  bool in_mid_frame() const { return begin_ < end_; }

  /// The next whole frame, after the preamble. With `exact`, no byte beyond it is read.
  std::optional<Frame> receive(std::size_t max_bytes, bool exact);
  /// Reads away what has come, so that closing doesn't reset the connection before our last words arrive.
  void skip_input() const;

 private:
  struct Outgoing {
    std::string bytes;
    std::vector<os::Fd> descriptors;
  };

  bool fill(std::size_t wanted, bool exact);
  std::string_view unread() const { return {input_.data() + begin_, end_ - begin_}; }

  os::Fd socket_;
  std::deque<Outgoing> output_;
  std::size_t sent_ = 0;
  std::size_t backlog_ = 0;
  std::vector<char> input_;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
  std::uint64_t bytes_received_ = 0;
  std::vector<os::Fd> descriptors_;
  bool greeted_ = false;
};

}  // namespace crossdock
