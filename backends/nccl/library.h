#pragma once

#include <array>
#include <cstddef>
#include <string>

namespace crossdock::nccl {

using UniqueId = std::array<char, 128>;

/// Why no libnccl can be found; empty if one can. Only a thorough check loads it.
std::string library_unavailable_reason(bool thorough);

/// These throw Error: with the fault `no_route` if the library is of no use.
void load_library();
UniqueId make_unique_id();

/// One rank of two. None of its calls waits for the peer, but destroying it, which aborts it, may block. It is used by
/// one thread, whose current device is its own.
class Communicator {
 public:
  Communicator(const UniqueId& id, int rank);
  ~Communicator();
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  /// Whether the last call has taken effect, so that another may be made. Throws if the communicator has failed.
  bool settled();

  /// What lies between these runs as one kernel, so its sends and receives can't wait for each other.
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
