// Opens a verbs device and registers memory with it. This file has the entry point of libcrossdock_verbs.so.

#include "backends/rdma/verbs/device.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/resource.h>

#include <algorithm>
#include <system_error>

#include "backends/rdma/verbs/data_direct.h"
#include "crossdock/error.h"
#include "engine/os/system.h"
#include "engine/os/text.h"

namespace crossdock::verbs {
namespace {

// The top bit of a partition key says that the port is a full member. Two limited members can't talk.
constexpr unsigned kFullMember = 0x8000;

struct VerbsRegion final : MemoryRegion {
  std::shared_ptr<Device> device;
  Owned<ibv_mr, ibv_dereg_mr> region;
};

}  // namespace

Device::Device(VerbsOptions chosen) : options(std::move(chosen)), source_(options.source) {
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
  fcntl(context->async_fd, F_SETFL, O_NONBLOCK);
  data_direct_folder_ = find_data_direct(context.get());
  if (options.source) pkey_index(query_port());  // A port outside the wanted partition is of no use.
}

void Device::read_events() {
  const std::scoped_lock lock(source_mutex_);
  for (ibv_async_event event{}; ibv_get_async_event(context.get(), &event) == 0; ibv_ack_async_event(&event)) {
    if (event.event_type == IBV_EVENT_GID_CHANGE || event.event_type == IBV_EVENT_PORT_ACTIVE) source_.reset();
  }
}

ibv_port_attr Device::query_port() const {
  ibv_port_attr port{};
  if (const int failure = ibv_query_port(context.get(), options.port, &port)) fail("query the port", failure);
  return port;
}

// Choosing reads a table of hundreds of files, so the last choice stands until an event or the GID itself says
// otherwise.
VerbsSource Device::source() {
  read_events();
  const std::scoped_lock lock(source_mutex_);
  ibv_gid gid{};
  if (!source_ || ibv_query_gid(context.get(), options.port, source_->gid_index, &gid) != 0 ||
      !std::ranges::equal(gid.raw, source_->gid)) {
    source_ = options.find_source();
  }
  return *source_;
}

std::uint16_t Device::pkey_index(const ibv_port_attr& port) const {
  if (port.link_layer == IBV_LINK_LAYER_ETHERNET) return 0;
  std::optional<std::uint16_t> limited;
  for (std::uint16_t index = 0; index < port.pkey_tbl_len; ++index) {
    __be16 entry = 0;
    if (ibv_query_pkey(context.get(), options.port, index, &entry) != 0) continue;
    const unsigned key = ntohs(entry);
    const bool is_wanted = options.pkey ? (key | kFullMember) == (*options.pkey | kFullMember)
                                        : options.pkey_index.value_or(index) == index;
    if ((key & ~kFullMember) == 0 || !is_wanted) continue;
    if ((key & kFullMember) != 0) return index;
    limited = limited.value_or(index);
  }
  if (limited) return *limited;
  const std::string wanted = options.pkey ? fmt::format(" {:#x} (CROSSDOCK_RDMA_PKEY)", *options.pkey)
                             : options.pkey_index
                                 ? fmt::format(" at index {} (CROSSDOCK_RDMA_PKEY_INDEX)", *options.pkey_index)
                                 : "";
  throw Error(Fault::failed, fmt::format("{} is in no partition{}", options.device, wanted));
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
  if (request.data_direct && !has_data_direct()) fail(doing, EOPNOTSUPP);
  const auto register_dma_buf = request.data_direct ? register_data_direct : ibv_reg_dmabuf_mr;
  registration->needs_flush = request.data_direct;
  registration->region.reset(
      request.dma_buf >= 0
          ? register_dma_buf(domain.get(), request.dma_buf_offset, request.size, request.address, request.dma_buf,
                             static_cast<int>(access))
          : ibv_reg_mr_iova2(domain.get(), os::pointer(request.address), request.size, request.address, access));
  registration->local_key = checked(registration->region.get(), doing)->lkey;
  registration->remote_key = registration->region->rkey;
  return registration;
}

}  // namespace crossdock::verbs

void crossdock::crossdock_open_nic(const VerbsOptions& options, std::shared_ptr<VerbsNic>& nic) {
  nic = std::make_shared<verbs::Device>(options);
}
