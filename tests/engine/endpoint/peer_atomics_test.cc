// A route may map a peer's memory and yet have no atomics on it, as between GPUs that only PCIe joins.

#include <gtest/gtest.h>

#include "backends/shm/shm.h"
#include "crossdock/endpoint.h"
#include "engine/transport/mapped_backend.h"

namespace crossdock {
namespace {

class WithoutAtomics final : public MappedBackend {
 public:
  explicit WithoutAtomics(const BackendContext& context) : MappedBackend("pcie"), shm_(make_shm(context)) {}

  MemoryHandle export_memory(const Buffer& buffer, const ExportRequest& request) override {
    return shm_->sharing()->export_memory(buffer, request);
  }
  std::optional<Route> import_memory(ImportRequest& request, const MemoryHandle& handle) override {
    Route route = shm_->sharing()->import_memory(request, handle).value();
    route.native_atomics = false;
    return route;
  }
  void stop() override { shm_->stop(); }

 private:
  std::unique_ptr<Backend> shm_;
};

TEST(PeerAtomics, GoThroughTheOwnerWhereTheRouteHasNone) {
  backend_types().push_back({"pcie", "", true, [](const Settings&, bool) { return std::string(); },
                             [](const BackendContext& context) -> std::unique_ptr<Backend> {
                               return std::make_unique<WithoutAtomics>(context);
                             }});
  Endpoint holder({.listen = "127.0.0.1", .transports = {{"pcie"}}});
  Endpoint owner({.listen = "127.0.0.1", .transports = {{"pcie"}}});
  backend_types().pop_back();
  const Region word = owner.allocate(8);
  const Remote remote = holder.open(owner.export_span(word));

  const Transfer write = holder.write(holder.allocate(8), remote);
  write.wait();
  const Transfer add = holder.fetch_add(remote, 5);
  add.wait();
  EXPECT_EQ(write.path(), "mapped");
  EXPECT_EQ(add.path(), "control");
  EXPECT_EQ(owner.wait_signal(word, 5, 0s), 5);
}

}  // namespace
}  // namespace crossdock
