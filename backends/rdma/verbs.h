#pragma once

// The interface of libcrossdock_verbs.so. Only that module links to libibverbs, and it is loaded on first use.

#include <string>

#include "crossdock/api.h"
#include "engine/rdma/nic.h"

namespace crossdock {

struct VerbsOptions {
  std::string device;
  std::uint8_t port = 1;
  std::uint8_t gid_index = 0;
  std::uint8_t service_level = 0;
  std::uint8_t traffic_class = 0;
  bool relaxed_ordering = true;
};

inline constexpr const char* kVerbsModule = "libcrossdock_verbs.so";

/// The module's entry point. Throws Error if the port can't be opened.
extern "C" CROSSDOCK_API void crossdock_open_nic(const VerbsOptions& options, std::shared_ptr<Nic>& nic);

}  // namespace crossdock
