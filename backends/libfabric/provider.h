#pragma once

// The interface of libcrossdock_libfabric.so. Only that module links to libfabric, and it is loaded on first use.
// A method that fails throws Error.

#include <sys/uio.h>

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "crossdock/api.h"
#include "engine/rdma/nic.h"

namespace crossdock::libfabric {

inline constexpr const char* kModule = "libcrossdock_libfabric.so";
inline constexpr unsigned kMaxSges = 4;

/// One operation, from when it is posted until it has completed. It must not move meanwhile.
struct Request {
  std::array<void*, 8> for_provider{};  ///< A provider that asks for FI_CONTEXT2 keeps its own state here.
  bool is_receive = false;
  bool done = false;
  std::size_t received_bytes = 0;
};

/// A read or a write of one range of the peer's memory.
struct Rma {
  std::array<iovec, kMaxSges> local{};
  std::array<void*, kMaxSges> descriptors{};
  std::size_t count = 0;
  std::uint64_t address = 0;
  std::uint64_t key = 0;
  bool is_read = false;
};

struct Registration {
  virtual ~Registration() = default;

  void* descriptor = nullptr;  ///< For this side's operations.
  std::uint64_t key = 0;       ///< For a peer's operations.
  std::uint64_t origin = 0;    ///< What a peer subtracts from a virtual address.
};

/// A reliable datagram endpoint for one peer, with a completion queue of its own. It keeps no order among operations.
/// One thread uses it at a time.
class RdmEndpoint {
 public:
  virtual ~RdmEndpoint() = default;

  virtual std::string address() const = 0;
  /// The address comes from the network, so this checks it.
  virtual void connect(std::string_view address) = 0;
  /// Registers memory that the peer can reach through this endpoint alone. The result must go before `close`.
  virtual std::unique_ptr<Registration> bind_memory(const MemoryRequest& request) = 0;

  /// These three return false if the provider has no room yet. A write completes once its bytes are visible.
  virtual bool post(const Rma& rma, Request& request) = 0;
  virtual bool send(iovec message, void* descriptor, Request& request) = 0;
  virtual bool receive(iovec buffer, void* descriptor, Request& request) = 0;

  /// Serves the peer, and marks the requests that have completed. Returns whether any has. Throws if one has failed.
  virtual bool progress() = 0;
  /// A descriptor that is readable when `progress` has work, or -1 if the provider can only be polled.
  virtual int wait_fd() const = 0;
  /// Prepares `wait_fd`. Returns false if `progress` must be called first.
  virtual bool may_sleep() = 0;
  /// Afterwards nothing touches memory through the endpoint, and no other method may be called. `wait_fd` stays open.
  virtual void close() = 0;
};

struct DeviceInfo {
  std::string name;
  std::string pci_address;  ///< In the form that sysfs uses. Empty for a device in software.
  std::uint64_t bytes_per_second = 0;
  unsigned sges = 1;
  std::uint64_t request_bytes = 0;
  /// Whether a key from `Device::register_memory` works on every endpoint, with virtual addresses. If not, a peer needs
  /// a key from `RdmEndpoint::bind_memory`, and no local descriptor is needed.
  bool shared_keys = false;
};

/// One NIC, which libfabric calls a domain. Thread-safe. Its endpoints and registrations keep it alive.
class Device {
 public:
  virtual ~Device() = default;

  virtual const DeviceInfo& info() const = 0;
  /// Without `shared_keys`, the result only keeps the memory pinned.
  virtual std::unique_ptr<Registration> register_memory(const MemoryRequest& request) = 0;
  virtual std::unique_ptr<RdmEndpoint> open_endpoint() = 0;
};

/// The providers on which closing an endpoint is a fence. The values travel on the wire.
enum class Provider : std::uint8_t { efa = 1, cxi = 2, tcp = 3 };

class Library {
 public:
  /// Opens each of the provider's NICs, of which there may be none. `tcp` listens on the numeric `host`.
  virtual std::vector<std::shared_ptr<Device>> open(Provider provider, const std::string& host) const = 0;
  /// The names of all the providers that could read and write here, whether they can fence or not.
  virtual std::vector<std::string> offered_providers() const = 0;
  virtual std::string version() const = 0;

 protected:
  ~Library() = default;
};

/// The module's entry point.
extern "C" CROSSDOCK_API const Library* crossdock_libfabric();

}  // namespace crossdock::libfabric
