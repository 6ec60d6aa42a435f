#pragma once

// Version 8 of NCCL's interface for network plugins, which no package ships as a header. Only the order and the types
// of the members matter. NCCL adapts this version to its later ones.

#include <cstddef>
#include <cstdint>

namespace crossdock::nccl_net {

/// The bytes that `listen` may fill, and that NCCL carries to `connect`.
inline constexpr std::size_t kHandleBytes = 128;
/// The requests that one connection must be able to hold.
inline constexpr std::size_t kMaxRequests = 32;
/// The bit for host memory, in `Properties::memory_kinds` and in `register_memory`.
inline constexpr int kHostMemory = 1;

enum class Result : int {
  success = 0,
  system_error = 2,
  internal_error = 3,  ///< NCCL has broken a rule of the interface.
  invalid_usage = 5,   ///< The user's settings or calls are wrong.
  remote_error = 6,    ///< The other rank has gone, or is silent.
};

enum class Severity : int { warning = 2, info = 3 };

/// The bits of NCCL_DEBUG_SUBSYS=INIT,NET.
inline constexpr unsigned long kInitAndNet = 0x11;

using Logger = void (*)(Severity, unsigned long subsystems, const char* file, int line, const char* format, ...);

struct Properties {
  const char* name = nullptr;
  const char* pci_path = nullptr;
  std::uint64_t guid = 0;
  int memory_kinds = 0;
  int registrations_are_global = 0;
  int megabits_per_second = 0;
  int port = 0;
  float latency_microseconds = 0;
  int max_connections = 0;
  int max_grouped_receives = 0;
  int offload_kind = 0;
  int offload_version = 0;
};

/// The table of calls. A call that would have to wait succeeds with a null connection or request, and NCCL repeats it.
struct Plugin {
  const char* name;
  Result (*init)(Logger);
  Result (*count_devices)(int* count);
  Result (*get_properties)(int device, Properties*);
  Result (*listen)(int device, void* handle, void** listener);
  Result (*connect)(int device, void* handle, void** sender, void** offload);
  Result (*accept)(void* listener, void** receiver, void** offload);
  Result (*register_memory)(void* connection, void* data, std::size_t nbytes, int kind, void** registration);
  void (*register_dma_buf)();
  Result (*deregister_memory)(void* connection, void* registration);
  Result (*send)(void* sender, void* data, int nbytes, int tag, void* registration, void** request);
  Result (*receive)(void* receiver, int count, void** data, int* sizes, int* tags, void** registrations,
                    void** request);
  Result (*flush)(void* receiver, int count, void** data, int* sizes, void** registrations, void** request);
  Result (*test)(void* request, int* done, int* sizes);
  Result (*close_sender)(void* sender);
  Result (*close_receiver)(void* receiver);
  Result (*close_listener)(void* listener);
  void (*get_offload_registration)();
  void (*receive_consumed)();
};

}  // namespace crossdock::nccl_net
