#pragma once

// An open domain of libfabric, and the registration of memory with it.

#include <rdma/fi_domain.h>

#include "backends/libfabric/ofi/handles.h"
#include "backends/libfabric/provider.h"

namespace crossdock::libfabric {

/// Thread-safe.
class Domain : public std::enable_shared_from_this<Domain> {
 public:
  Domain(Provider provider, std::shared_ptr<fi_info> info);

  fi_info& info() const { return *info_; }
  fid_fabric* fabric() const { return fabric_.get(); }
  fid_domain* get() const { return domain_.get(); }

  /// `endpoint` is the one through which peers reach the memory, if the provider needs to know.
  std::unique_ptr<Registration> register_memory(const MemoryRequest& request, fid_ep* endpoint);

 private:
  void make_closed_keys_dead() const;

  std::shared_ptr<fi_info> info_;
  Owned<fid_fabric> fabric_;
  Owned<fid_domain> domain_;
};

/// Throws unless the provider can reach that kind of memory.
void require_reach(const fi_info& info, const MemoryRequest& request);

std::unique_ptr<RdmEndpoint> open_endpoint_in(std::shared_ptr<Domain> domain);

}  // namespace crossdock::libfabric
