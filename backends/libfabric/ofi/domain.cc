#include "backends/libfabric/ofi/domain.h"

#include <sys/resource.h>

#include <random>

#include "backends/libfabric/ofi/later_versions.h"
#include "engine/os/system.h"

namespace crossdock::libfabric {
namespace {

struct OpenRegistration final : Registration {
  std::shared_ptr<Domain> domain;
  Owned<fid_mr> region;
};

std::uint64_t access_for(const MemoryRequest& request) {
  // FI_WRITE and FI_SEND let the NIC read the memory, and FI_READ and FI_RECV let it write the memory.
  std::uint64_t access = FI_WRITE | FI_SEND;
  if (!request.read_only) access |= FI_READ | FI_RECV;
  if (request.for_peers) access |= FI_REMOTE_READ;
  if (request.for_peers && !request.read_only && !request.peers_read_only) access |= FI_REMOTE_WRITE;
  return access;
}

// Anyone can connect to a port of `tcp`, so a key must be hard to guess. The top bit is clear, because all ones mean
// that there is no key.
std::uint64_t random_key() {
  std::random_device random;
  return (std::uint64_t{random()} << 32 | random()) >> 1;
}

std::string memlock_remedy(int status) {
  rlimit locked{};
  if (status != -FI_ENOMEM || getrlimit(RLIMIT_MEMLOCK, &locked) != 0 || locked.rlim_cur == RLIM_INFINITY) return {};
  return fmt::format(" under a memlock limit of {} bytes, which `ulimit -l unlimited` lifts",
                     group_digits(locked.rlim_cur));
}

}  // namespace

Domain::Domain(Provider provider, std::shared_ptr<fi_info> info)
    : info_(std::move(info)),
      fabric_(opened<fid_fabric>("open a fabric",
                                 [&](auto** fabric) { return fi_fabric(info_->fabric_attr, fabric, nullptr); })),
      domain_(opened<fid_domain>(
          "open a domain", [&](auto** domain) { return fi_domain(fabric_.get(), info_.get(), domain, nullptr); })) {
  if (provider == Provider::cxi) make_closed_keys_dead();
}

// By default, `cxi` may leave a closed key working, or give its value to another registration. See fi_cxi(7).
void Domain::make_closed_keys_dead() const {
  for (auto [command, value] : {std::pair(kCxiSetMrMatchEvents, true), std::pair(kCxiSetOptimizedMrs, false),
                                std::pair(kCxiSetProviderKeyCache, false)}) {
    check(fi_control(&domain_->fid, command, &value), "promise that a closed key is dead, so it can't fence");
  }
}

std::unique_ptr<Registration> Domain::register_memory(const MemoryRequest& request, fid_ep* endpoint) {
  require_reach(*info_, request);
  const iovec range{os::pointer(request.address), request.size};
  const DmaBuf dma_buf{request.dma_buf, request.dma_buf_offset, request.size,
                       os::pointer(request.address - request.dma_buf_offset)};
  Extended<fi_mr_attr> attributes;
  // Later headers make `mr_iov` a union with a pointer to fi_mr_dmabuf.
  attributes.known.mr_iov = request.dma_buf >= 0 ? reinterpret_cast<const iovec*>(&dma_buf) : &range;
  attributes.known.iov_count = 1;
  attributes.known.access = access_for(request);
  attributes.known.requested_key = random_key();
  if (request.device >= 0) {
    attributes.known.iface = FI_HMEM_CUDA;
    attributes.known.device.cuda = request.device;
  }

  fid_mr* region = nullptr;
  const int status = fi_mr_regattr(get(), &attributes.known, request.dma_buf >= 0 ? kMrDmaBuf : 0, &region);
  check(status, fmt::format("register {} bytes{}", group_digits(request.size), memlock_remedy(status)));
  auto registration = std::make_unique<OpenRegistration>();
  registration->domain = shared_from_this();
  registration->region.reset(region);

  const int mode = info_->domain_attr->mr_mode;
  if (endpoint && (mode & FI_MR_ENDPOINT)) {
    check(fi_mr_bind(region, &endpoint->fid, 0), "bind memory to an endpoint");
    check(fi_mr_enable(region), "enable registered memory");
  }
  registration->descriptor = fi_mr_desc(region);
  registration->key = fi_mr_key(region);
  registration->origin = mode & FI_MR_VIRT_ADDR ? 0 : request.address;
  return registration;
}

void require_reach(const fi_info& info, const MemoryRequest& request) {
  if (request.device >= 0 && !(info.caps & FI_HMEM)) {
    throw Error(Fault::failed,
                fmt::format("libfabric's provider {} has no support for GPU memory here", info.fabric_attr->prov_name));
  }
  if (request.dma_buf >= 0 && api_version() < kFirstWithDmaBuf) {
    throw Error(Fault::failed, "libfabric takes a dma-buf from version 1.20 on");
  }
}

}  // namespace crossdock::libfabric
