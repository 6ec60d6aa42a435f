#include "backends/libfabric/nic.h"

#include "backends/libfabric/queue_pairs.h"
#include "engine/os/system.h"

namespace crossdock::libfabric {
namespace {

struct SharedRegion final : MemoryRegion {
  explicit SharedRegion(std::unique_ptr<Registration> made) : registration(std::move(made)) {
    local_key = os::address_of(registration->descriptor);
    remote_key = registration->key;
  }

  std::unique_ptr<Registration> registration;
};

class DeviceNic final : public Nic {
 public:
  DeviceNic(std::shared_ptr<Device> device, std::shared_ptr<os::Executor> threads)
      : device_(std::move(device)), threads_(std::move(threads)) {}

  // libfabric reports no such limit.
  std::uint64_t largest_region() const override { return -1ULL; }

  std::unique_ptr<MemoryRegion> register_memory(const MemoryRequest& request) override {
    std::unique_ptr<Registration> registration = device_->register_memory(request);
    if (device_->info().shared_keys) return std::make_unique<SharedRegion>(std::move(registration));
    return regions_->add(request, std::move(registration));
  }

  std::unique_ptr<QueuePairs> create_queue_pairs(const QueueOptions& options) override {
    return make_queue_pairs(*device_, regions_, threads_, options);
  }

 private:
  std::shared_ptr<Device> device_;
  std::shared_ptr<os::Executor> threads_;
  std::shared_ptr<RegionTable> regions_ = std::make_shared<RegionTable>();
};

}  // namespace

std::shared_ptr<Nic> make_nic(std::shared_ptr<Device> device, std::shared_ptr<os::Executor> threads) {
  return std::make_shared<DeviceNic>(std::move(device), std::move(threads));
}

}  // namespace crossdock::libfabric
