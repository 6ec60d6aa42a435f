#pragma once

#include <sys/uio.h>

#include <span>
#include <string>
#include <string_view>

namespace crossdock {

/// Reliable, ordered bytes over a fabric, between two ends that have exchanged cards. Used as a Stream is.
class Pipe {
 public:
  virtual ~Pipe() = default;

  virtual std::string card() = 0;
  virtual void join(std::string_view card) = 0;

  virtual std::size_t send(std::span<const iovec> data) = 0;
  virtual std::size_t receive(std::span<const iovec> room) = 0;
  /// The descriptor to sleep on, always the same; or -1 if there is something to do now.
  virtual int arm(bool sending, bool receiving) = 0;
};

}  // namespace crossdock
