#pragma once

// What every use of OpenSSL in the engine needs.

#include <string_view>

namespace crossdock {

/// A thread calls OpenSSL only while it has one of these, and never has two. The first one starts the library.
///
/// OpenSSL has global locks and no fork handlers, so fork() waits until no thread is inside it. OpenSSL may also free
/// its state at exit, while the engine's threads still run. That waits too, and from then on the constructor throws.
class OpensslScope {
 public:
  OpensslScope();
  ~OpensslScope();
  OpensslScope(const OpensslScope&) = delete;
  OpensslScope& operator=(const OpensslScope&) = delete;

  /// Calls OpenSSL's function to free the object, unless the library has ended.
  template <class Object>
  static void free(void (*function)(Object*), Object* object) noexcept {
    if (enter()) function(object);
    leave();
  }

 private:
  /// Returns whether the library is still there. The caller must leave either way.
  static bool enter() noexcept;
  static void leave() noexcept;
};

/// Throws "cannot <doing>", with the reason that OpenSSL has recorded for this thread.
[[noreturn]] void throw_openssl_error(std::string_view doing);

}  // namespace crossdock
