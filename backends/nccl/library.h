#pragma once

// The few calls of NCCL that the backend makes. The library is loaded at run time.

#include <array>
#include <cstddef>
#include <string>

namespace crossdock::nccl {

using UniqueId = std::array<char, 128>;

/// Why no libnccl can be found; empty if one can. Only a thorough check looks, because that loads the library.
std::string library_unavailable_reason(bool thorough);

/// These two throw Error. The fault is `no_route` if the library is missing or too old.
void load_library();
UniqueId make_unique_id();

/// One rank of a non-blocking communicator of two ranks. No method waits for the peer, but the destructor aborts the
/// communicator, and may block. Only one thread uses the object, and that thread's current device is the rank's.
class Communicator {
 public:
  Communicator(const UniqueId& id, int rank);
  ~Communicator();
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  /// Whether the last call has taken effect, so that another may be made. Throws if the communicator has failed.
  bool ready_for_call();

  /// The sends and receives of one group run as one kernel, so none of them has to wait for another to end.
  void begin_group();
  void send(const void* data, std::size_t size, void* stream);
  void receive(void* data, std::size_t size, void* stream);
  void end_group();

 private:
  void* handle_ = nullptr;
  int (*abort_)(void*);
  int peer_;
};

}  // namespace crossdock::nccl
