#pragma once

#include <optional>
#include <string>

#include "engine/transport/framed_stream.h"

namespace crossdock {

/// A socket over which the two ends of some other connection exchange cards, and learn when the other has gone. Never
/// blocks.
class Rendezvous {
 public:
  /// A dialler gives the greeting.
  explicit Rendezvous(os::Fd socket, const std::string& greeting = {});

  void send(std::string_view card);
  /// The other end's `receive` throws it, if that is still there.
  void refuse(const Error& error);
  /// Sends what is queued, and returns the next card if it has come. Throws once the connection has ended.
  std::optional<std::string> receive();

  int fd() const { return channel_.socket().get(); }
  /// What to wait for.
  std::uint32_t events() const;
  /// Nothing may be queued.
  os::Fd release() { return channel_.release(); }

 private:
  FramedStream channel_;
};

}  // namespace crossdock
