#pragma once

// Owned file descriptors, the errors of system calls, and protection against fork().

#include <cerrno>
#include <cstdint>
#include <string_view>
#include <utility>

#include "crossdock/error.h"

namespace crossdock::os {

/// A failed system call, with its errno.
class SystemError : public Error {
 public:
  explicit SystemError(std::string_view doing, int number = errno);
  int number() const { return number_; }

 private:
  int number_;
};

/// Tells whether an object was inherited through fork(). The threads, locks and descriptors of such an object belong to
/// the parent, so the child must leave them alone.
class ForkGuard {
 public:
  ForkGuard();
  bool inherited() const;

 private:
  std::uint32_t forks_;
};

/// Owns a descriptor. A forked child closes every Fd at once, so that it can't keep a dead parent's sockets open.
class Fd {
 public:
  Fd() = default;
  /// Takes the result of a system call, and throws "cannot <doing>: ..." if the call failed.
  Fd(int result, std::string_view doing);
  Fd(Fd&& other) noexcept : number_(std::exchange(other.number_, -1)), fork_guard_(other.fork_guard_) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(number_, other.number_);
    std::swap(fork_guard_, other.fork_guard_);
    return *this;
  }
  ~Fd();

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }
  Fd duplicate() const;

 private:
  int number_ = -1;
  ForkGuard fork_guard_;
};

}  // namespace crossdock::os
