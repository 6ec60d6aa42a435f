// Opens a verbs device and registers memory with it. This file has the entry point of libcrossdock_verbs.so.

#include "backends/rdma/verbs/device.h"

#include <sys/resource.h>

#include <system_error>

#include "crossdock/error.h"
#include "engine/os/system.h"
#include "engine/os/text.h"

namespace crossdock::verbs {
namespace {

struct VerbsRegion final : MemoryRegion {
  std::shared_ptr<Device> device;
  Owned<ibv_mr, ibv_dereg_mr> region;
};

}  // namespace

Device::Device(VerbsOptions chosen) : options(std::move(chosen)) {
  // Before Linux 5.12, a fork without ibv_fork_init may leave the NIC with the child's copies of the pages.
  if (ibv_is_fork_initialized() == IBV_FORK_DISABLED) ibv_fork_init();
  const Owned<ibv_device*, ibv_free_device_list> all(checked(ibv_get_device_list(nullptr), "list the devices"));
  ibv_device** found = all.get();
  while (*found && options.device != ibv_get_device_name(*found)) ++found;
  if (!*found) {
    throw Error(
        Fault::no_route,
        fmt::format(
            "libibverbs doesn't see {}; install its provider (ibverbs-providers), and give a container /dev/infiniband",
            options.device));
  }
  context.reset(checked(ibv_open_device(*found), "open the device"));
  command_fd_.emplace(context->cmd_fd, context->device->dev_name);
  event_fd_.emplace(context->async_fd);
  domain.reset(checked(ibv_alloc_pd(context.get()), "make a protection domain"));
  if (const int failure = ibv_query_device(context.get(), &attributes)) fail("query the device", failure);
}

void Device::fail(std::string_view doing, int number) const {
  std::string remedy;
  rlimit locked{};
  if ((number == ENOMEM || number == EPERM) && getrlimit(RLIMIT_MEMLOCK, &locked) == 0 &&
      locked.rlim_cur != RLIM_INFINITY) {
    remedy = fmt::format(
        "; the memlock limit is {} bytes: raise it with `ulimit -l unlimited`, with LimitMEMLOCK=infinity under "
        "systemd, or with `--ulimit memlock=-1` in Docker",
        group_digits(locked.rlim_cur));
  }
  throw Error(Fault::failed, fmt::format("cannot {} on {}: {}{}", doing, options.device,
                                         std::generic_category().message(number), remedy));
}

std::unique_ptr<MemoryRegion> Device::register_memory(const MemoryRequest& request) {
  unsigned access = options.relaxed_ordering ? unsigned{IBV_ACCESS_RELAXED_ORDERING} : 0U;
  if (!request.read_only) access |= IBV_ACCESS_LOCAL_WRITE;
  if (request.for_peers) access |= IBV_ACCESS_REMOTE_READ;
  if (request.for_peers && !request.read_only && !request.peers_read_only) access |= IBV_ACCESS_REMOTE_WRITE;
  const std::string doing = fmt::format("register {} bytes", group_digits(request.size));
  auto registration = std::make_unique<VerbsRegion>();
  registration->device = shared_from_this();
  registration->region.reset(
      request.dma_buf >= 0
          ? ibv_reg_dmabuf_mr(domain.get(), request.dma_buf_offset, request.size, request.address, request.dma_buf,
                              static_cast<int>(access))
          : ibv_reg_mr_iova2(domain.get(), os::pointer(request.address), request.size, request.address, access));
  registration->local_key = checked(registration->region.get(), doing)->lkey;
  registration->remote_key = registration->region->rkey;
  return registration;
}

}  // namespace crossdock::verbs

void crossdock::crossdock_open_nic(const VerbsOptions& options, std::shared_ptr<Nic>& nic) {
  nic = std::make_shared<verbs::Device>(options);
}
