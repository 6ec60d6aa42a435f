#pragma once

// The engine's settings, which come from the CROSSDOCK_* variables and from an endpoint's options.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "crossdock/info.h"
#include "engine/os/clock.h"
#include "engine/os/device_list.h"
#include "engine/os/socket.h"

namespace crossdock {

/// The table in settings.cc gives each setting's default and help text.
struct Settings {
  std::string listen;  ///< Once resolved, the first of `listen_addresses`.
  std::vector<os::Address> listen_addresses;
  bool encrypt = true;
  std::optional<bool> compress;  ///< Empty if each link decides by its trials.
  std::vector<std::string> transports;
  Duration timeout{};
  std::uint64_t threads = 0;
  std::uint64_t tcp_streams = 0;
  std::uint64_t queue_depth = 0;
  bool shm_cross_memory = false;
  std::uint64_t cuda_max_sms = 0;
  std::uint64_t staging_bytes = 0;
  std::uint64_t registration_cache_bytes = 0;
  std::uint64_t nccl_communicators = 0;
  DeviceList rdma_devices;
  std::optional<std::uint64_t> rdma_gid_index;
  std::uint64_t rdma_queue_pairs = 0;
  std::uint64_t rdma_service_level = 0;
  std::optional<std::uint64_t> rdma_traffic_class;
  std::optional<std::uint64_t> rdma_pkey;
  std::optional<std::uint64_t> rdma_pkey_index;
  bool rdma_relaxed_ordering = false;
  Duration rdma_retry_timeout{};
  Duration rdma_stall_timeout{};
  /// For each setting whose value is the site's choice for UCX or NCCL: where that choice is written.
  std::map<std::string, std::string, std::less<>> site_sources;

  /// Reads the CROSSDOCK_* variables. A value in `given` overrides its variable. An invalid value throws
  /// std::invalid_argument, and an unknown name is logged.
  static Settings from_environment(const std::map<std::string, std::string>& given = {});
  /// Like `from_environment`, but also resolves `listen` to numeric hosts and ports, which may ask DNS.
  static Settings resolved(const std::map<std::string, std::string>& given);

  /// Returns whether the user has named the transport or chosen its devices, and so must be told if it can't be used.
  bool asks_for(std::string_view transport) const;
  std::vector<SettingInfo> describe() const;
};

inline constexpr std::uint64_t kMaxQueueDepth = 64;
inline constexpr std::uint64_t kMaxQueuePairs = 16;
inline constexpr Duration kMaxTimeout = 24h * 365;

}  // namespace crossdock
