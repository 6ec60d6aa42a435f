#pragma once

// Sends and receives the frames of engine/wire/control_frames.h.

#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "engine/transport/socket_stream.h"
#include "engine/transport/tls_stream.h"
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

/// A stream that carries frames: a control connection, or the socket over which a backend sets up a connection on its
/// fabric. Its first frames go in the clear, and the rest under TLS. No call blocks, and calls throw once the
/// connection has ended.
///
/// One thread may be in `receive` while another queues and flushes.
class FramedStream {
 public:
  explicit FramedStream(os::Fd socket) : FramedStream(std::make_unique<SocketStream>(std::move(socket))) {}
  explicit FramedStream(std::unique_ptr<SocketStream> socket);
  /// A stream that is no socket carries no descriptors.
  explicit FramedStream(std::unique_ptr<Stream> stream);

  /// Only for a stream over a socket.
  const os::Fd& socket() const { return socket_->socket(); }
  /// Returns what to wait for until more can be received or flushed.
  os::Next await();

  /// Encrypts all that is queued or received from now on. Until now, `receive` must have been exact.
  void start_tls(TlsRole role, const Key& key);
  bool encrypted() const { return tls_ != nullptr; }
  /// Returns whether both ends have proved the key. It reads no byte beyond the handshake.
  bool finish_handshake() { return tls_->finish_handshake(); }

  // These two end the frames. Nothing may be queued, and `receive` must have been exact.
  /// Returns the encrypted stream.
  std::unique_ptr<Stream> release();
  /// Returns the socket, for cleartext. The handshake must be over, and nothing sent or received since.
  os::Fd release_socket() { return socket_->release(); }

  void queue(std::string bytes, std::vector<os::Fd> descriptors = {});
  /// Sends as many of the queued bytes as the stream takes.
  void flush();
  /// About how many queued bytes have not been sent. It is 0 only if all have.
  std::size_t backlog() const { return queued_ + held_by_stream_; }
  std::uint64_t bytes_received() const { return bytes_received_; }
  /// Whether bytes have arrived that `receive` has not yet returned in a frame.
  bool in_mid_frame() const { return begin_ < end_; }

  /// Returns the next frame once all of it has arrived. In the clear, the first call also checks the preamble. With
  /// `exact`, no byte beyond the frame is read, so that the stream can be handed on.
  std::optional<Frame> receive(std::size_t max_bytes, bool exact);
  /// Discards what has arrived. Closing a socket with unread input resets the connection, and the other side could
  /// then lose our last frame.
  void skip_input() const;

  // The rest is for a socket that carries only `setup` frames.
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
  /// This stays where it is when the FramedStream is moved.
  struct Pinned {
    std::mutex mutex;  ///< A leaf lock around each call of the stream, whose two directions share their state.
    std::vector<os::Fd> descriptors;
  };

  /// Reads until `wanted` bytes are unread. Returns false if the stream runs out first.
  bool fill(std::size_t wanted, bool exact);
  std::string_view unread() const { return {input_.data() + begin_, end_ - begin_}; }

  std::unique_ptr<Pinned> pinned_ = std::make_unique<Pinned>();
  SocketStream* socket_ = nullptr;  ///< The innermost stream, if that is a socket.
  TlsStream* tls_ = nullptr;        ///< The outermost stream, once TLS has started.
  std::unique_ptr<Stream> stream_;
  std::deque<Outgoing> output_;
  std::size_t sent_ = 0;  ///< Bytes of the first of `output_`.
  std::size_t queued_ = 0;
  std::size_t held_by_stream_ = 0;
  std::vector<char> input_;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
  std::uint64_t bytes_received_ = 0;
  bool expects_preamble_ = true;
};

}  // namespace crossdock
