#pragma once

// Sends and receives the frames of engine/wire/control_frames.h over a socket.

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

/// A socket that carries frames: a control connection, or the socket over which a backend sets up a connection on its
/// fabric. No call blocks, and calls throw once the connection has ended.
class FramedStream {
 public:
  explicit FramedStream(os::Fd socket) : socket_(std::move(socket)) {}

  const os::Fd& socket() const { return socket_; }
  /// Gives the socket up. Bytes that are still queued are lost.
  os::Fd release() { return std::move(socket_); }
  /// The epoll events to wait for.
  std::uint32_t poll_events() const;

  void queue(std::string bytes, std::vector<os::Fd> descriptors = {});
  /// Sends as many of the queued bytes as the socket takes.
  void flush();
  /// How many queued bytes have not been sent.
  std::size_t backlog() const { return backlog_; }
  std::uint64_t bytes_received() const { return bytes_received_; }
  /// Whether bytes have arrived that `receive` has not yet returned in a frame.
  bool in_mid_frame() const { return begin_ < end_; }

  /// Returns the next frame once all of it has arrived. The first call also checks the preamble. With `exact`, no byte
  /// beyond the frame is read, so that the socket can be handed on.
  std::optional<Frame> receive(std::size_t max_bytes, bool exact);
  /// Discards what has arrived. Closing a socket with unread input resets the connection, and the other side could
  /// then lose our last frame.
  void skip_input() const;

  // The rest is for a socket that carries only `setup` frames.
  /// Queues the greeting, which only the dialler has, and the preamble.
  static FramedStream for_setup(os::Fd socket, const std::string& greeting = {});
  void send_setup(std::string_view body);
  /// Makes the other side's `receive_setup` throw the error. Does nothing if the other side has gone.
  void refuse_setup(const Error& error);
  /// Flushes, and returns the body of the next frame if it has arrived. Reads no byte beyond that frame.
  std::optional<std::string> receive_setup();

 private:
  struct Outgoing {
    std::string bytes;
    std::vector<os::Fd> descriptors;
  };

  /// Reads until `wanted` bytes are unread. Returns false if the socket runs out first.
  bool fill(std::size_t wanted, bool exact);
  std::string_view unread() const { return {input_.data() + begin_, end_ - begin_}; }

  os::Fd socket_;
  std::deque<Outgoing> output_;
  std::size_t sent_ = 0;  ///< Bytes of the first of `output_`.
  std::size_t backlog_ = 0;
  std::vector<char> input_;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
  std::uint64_t bytes_received_ = 0;
  std::vector<os::Fd> descriptors_;
  bool has_preamble_ = false;
};

}  // namespace crossdock
