// Finds and opens a provider's NICs. This file has the entry point of libcrossdock_libfabric.so.

#include <cstring>
#include <set>

#include "backends/libfabric/ofi/domain.h"
#include "backends/libfabric/ofi/later_versions.h"

namespace crossdock::libfabric {
namespace {

constexpr std::uint64_t kCapabilities =
    FI_MSG | FI_SEND | FI_RECV | FI_RMA | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE | FI_REMOTE_COMM;

// `efa` pins a packet of about 9 KB for each entry of each endpoint's queues, and by default has thousands.
constexpr std::size_t kEfaQueueEntries = 512;

using InfoList = std::shared_ptr<fi_info>;

// Before 1.18, `tcp` had reliable datagrams only through `ofi_rxm`, and today's `tcp` was called `net`.
const char* name_of(Provider provider) {
  if (provider == Provider::tcp) return fi_version() < FI_VERSION(1, 18) ? "net" : "tcp";
  return provider == Provider::efa ? "efa" : "cxi";
}

/// Returns null if nothing matches. A null `provider` or `host` matches any.
InfoList find(const char* provider, const char* host, std::uint64_t capabilities) {
  const InfoList hints(fi_allocinfo(), fi_freeinfo);
  if (!hints) throw std::bad_alloc();
  hints->caps = capabilities;
  hints->mode = FI_CONTEXT | FI_CONTEXT2;
  hints->ep_attr->type = FI_EP_RDM;
  hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
  hints->domain_attr->threading = FI_THREAD_SAFE;
  hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
  // With FI_MR_LOCAL, `efa` keeps no registration cache, and so hooks no allocator.
  hints->domain_attr->mr_mode =
      FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT | FI_MR_HMEM;
  if (provider) hints->fabric_attr->prov_name = strdup(provider);
  fi_info* found = nullptr;
  const int status = fi_getinfo(api_version(), host, nullptr, host ? FI_SOURCE : 0, hints.get(), &found);
  if (status == -FI_ENODATA) return nullptr;
  check(status, "list its providers");
  return {found, fi_freeinfo};
}

DeviceInfo describe(const fi_info& info) {
  const int mode = info.domain_attr->mr_mode;
  DeviceInfo described{.name = info.domain_attr->name,
                       .sges = static_cast<unsigned>(std::min<std::size_t>(info.tx_attr->iov_limit, kMaxSges)),
                       .request_bytes = info.ep_attr->max_msg_size,
                       .shared_keys = (mode & FI_MR_VIRT_ADDR) && !(mode & FI_MR_ENDPOINT)};
  if (!described.shared_keys && (mode & (FI_MR_LOCAL | FI_MR_HMEM))) {
    throw Error(Fault::no_route,
                fmt::format("{} needs local memory to be registered with each endpoint", described.name));
  }
  if (info.nic && info.nic->link_attr) described.bytes_per_second = info.nic->link_attr->speed / 8;
  if (info.nic && info.nic->bus_attr && info.nic->bus_attr->bus_type == FI_BUS_PCI) {
    const fi_pci_attr& pci = info.nic->bus_attr->attr.pci;
    described.pci_address =
        fmt::format("{:04x}:{:02x}:{:02x}.{:x}", pci.domain_id, pci.bus_id, pci.device_id, pci.function_id);
  }
  return described;
}

/// With `tcp`, each endpoint has a domain to itself. The provider keeps a half-made connection in the domain, with a
/// pointer to the endpoint that accepted it, so the domain can't safely outlive that endpoint.
class OpenDevice final : public Device {
 public:
  OpenDevice(Provider provider, InfoList info)
      : provider_(provider), info_(std::move(info)), described_(describe(*info_)) {
    if (provider != Provider::tcp) shared_domain_ = std::make_shared<Domain>(provider, info_);
  }

  const DeviceInfo& info() const override { return described_; }

  std::unique_ptr<Registration> register_memory(const MemoryRequest& request) override {
    require_reach(*info_, request);
    if (!shared_domain_) return std::make_unique<Registration>();
    MemoryRequest wanted = request;
    wanted.for_peers &= described_.shared_keys;
    return shared_domain_->register_memory(wanted, nullptr);
  }

  std::unique_ptr<RdmEndpoint> open_endpoint() override {
    return open_endpoint_in(shared_domain_ ? shared_domain_ : std::make_shared<Domain>(provider_, info_));
  }

 private:
  Provider provider_;
  InfoList info_;
  DeviceInfo described_;
  std::shared_ptr<Domain> shared_domain_;
};

class LoadedLibrary final : public Library {
 public:
  std::vector<std::shared_ptr<Device>> open(Provider provider, const std::string& host) const override {
    const char* name = name_of(provider);
    InfoList list = provider == Provider::tcp ? nullptr : find(name, nullptr, kCapabilities | FI_HMEM);
    if (!list) list = find(name, provider == Provider::tcp ? host.c_str() : nullptr, kCapabilities);

    std::vector<std::shared_ptr<Device>> devices;
    std::set<std::string_view> domains;
    for (fi_info* info = list.get(); info; info = info->next) {
      // A name such as "tcp;ofi_rxm" is another provider. The fabric `efa-direct` can't tell when a write is visible.
      if (std::strcmp(info->fabric_attr->prov_name, name) != 0) continue;
      if (info->fabric_attr->name && std::strcmp(info->fabric_attr->name, "efa-direct") == 0) continue;
      if (!domains.insert(info->domain_attr->name).second) continue;
      // With FI_LOCAL_COMM, `efa` hands a peer on this host to the provider `shm`, which can neither fence nor sleep.
      if (provider == Provider::efa) {
        info->caps &= ~FI_LOCAL_COMM;
        info->tx_attr->size = std::min(info->tx_attr->size, kEfaQueueEntries);
        info->rx_attr->size = std::min(info->rx_attr->size, kEfaQueueEntries);
      }
      devices.push_back(std::make_shared<OpenDevice>(provider, InfoList(list, info)));
      if (provider == Provider::tcp) break;
    }
    return devices;
  }

  std::vector<std::string> offered_providers() const override {
    std::set<std::string> names;
    const InfoList list = find(nullptr, nullptr, kCapabilities & ~FI_REMOTE_COMM);
    for (const fi_info* info = list.get(); info; info = info->next) names.insert(info->fabric_attr->prov_name);
    return {names.begin(), names.end()};
  }

  std::string version() const override { return fmt::format("{}.{}", FI_MAJOR(fi_version()), FI_MINOR(fi_version())); }
};

}  // namespace

const Library* crossdock_libfabric() {
  static const LoadedLibrary library;
  return &library;
}

}  // namespace crossdock::libfabric
