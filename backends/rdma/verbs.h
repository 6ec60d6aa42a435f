#pragma once

// The interface of libcrossdock_verbs.so. Only that module links to libibverbs, and it is loaded on first use.

#include <array>
#include <functional>
#include <optional>
#include <string>

#include "crossdock/api.h"
#include "engine/rdma/nic.h"

namespace crossdock {

/// What a port's packets carry as their source. It depends on the port's addresses, which may change.
struct VerbsSource {
  std::uint8_t gid_index = 0;
  std::array<std::uint8_t, 16> gid{};
  std::uint8_t traffic_class = 0;
};

struct VerbsOptions {
  std::string device;
  std::uint8_t port = 1;
  /// The source when the port was listed, if it had one.
  std::optional<VerbsSource> source;
  /// Chooses the source anew, after the port has changed. Throws Error if it has none.
  std::function<VerbsSource()> find_source;
  std::uint8_t service_level = 0;
  /// The InfiniBand partition. With neither, it is the first of which the port is a full member.
  std::optional<std::uint64_t> pkey;
  std::optional<std::uint64_t> pkey_index;
  bool relaxed_ordering = true;
  Duration retry_timeout{};
};

class VerbsNic : public Nic {
 public:
  /// The descriptor is readable while the port has events, which `read_events` takes.
  virtual int event_descriptor() const = 0;
  virtual void read_events() = 0;
  /// Returns the folder of the NIC's Data Direct function, from the root of sysfs on. It is empty if there is none.
  virtual std::string data_direct_folder() const = 0;
};

inline constexpr const char* kVerbsModule = "libcrossdock_verbs.so";

/// The module's entry point. Throws Error if the port can't be opened.
extern "C" CROSSDOCK_API void crossdock_open_nic(const VerbsOptions& options, std::shared_ptr<VerbsNic>& nic);

}  // namespace crossdock
