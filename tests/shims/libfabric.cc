// A preloaded library that makes a real provider of libfabric keep no order, as EFA keeps none. It holds each write,
// read and send back for a random number of polls, and hands them on shuffled. Every byte still goes through libfabric.
//
// With LIBFABRIC_SHIM=efa or cxi, the real provider also goes by that name, and the rules of that provider's man page
// are imposed. The process aborts if one is broken.
//
//   efa   two NICs; virtual addresses; the provider's 32-bit keys; a valid descriptor for all local memory
//   cxi   the provider's 64-bit keys, once memory is bound to an endpoint; one local segment; closed keys must be dead
//
// The real provider is `tcp` on the loopback, which then offers no descriptor to sleep on. With
// LIBFABRIC_SHIM_OVER=verbs it is `verbs`, whose keys and registrations are those of an RDMA device.

#include <dlfcn.h>
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <random>
#include <string>
#include <utility>
#include <vector>

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value ? value : "";
}

void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "libfabric shim: broken rule: %s\n", rule);
  std::abort();
}

// The product loads libfabric privately, so RTLD_NEXT would not find it.
template <class Function>
Function* real(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libfabric.so.1", RTLD_LAZY | RTLD_NOLOAD), name));
}

/// A table of libfabric's functions, some of which have been replaced.
template <class Table>
struct Patched {
  Table* original = nullptr;
  Table ours{};

  Table& install(Table*& in_object) {
    ours = *(original = in_object);
    in_object = &ours;
    return ours;
  }
};

struct HeldOperation {
  unsigned polls_left;
  std::uint64_t number;
  std::function<ssize_t()> post;
};

/// What the shim keeps for one object of libfabric. Each class of object uses some of the members.
struct Object {
  Patched<fi_ops> common;
  Patched<fi_ops_fabric> fabric;
  Patched<fi_ops_domain> domain;
  Patched<fi_ops_mr> registration;
  Patched<fi_ops_cq> queue;
  Patched<fi_ops_rma> rma;
  Patched<fi_ops_msg> messages;
  std::map<int, bool> controls;     ///< Of a domain.
  fid* bound_to = nullptr;          ///< The endpoint of a completion queue or a registration.
  std::vector<HeldOperation> held;  ///< Of an endpoint, as is the next.
  std::uint64_t newest_posted = 0;
  iovec range{};  ///< Of a registration, as are the next two.
  void* descriptor = nullptr;
  std::uint64_t key = 0;
};

struct Shim {
  const std::string posed = variable("LIBFABRIC_SHIM");
  const bool over_verbs = variable("LIBFABRIC_SHIM_OVER") == "verbs";
  std::recursive_mutex mutex;
  std::map<const void*, Object> objects;
  std::map<std::string, fi_info*> real_infos;  ///< By the name of the posed domain.
  std::mt19937 random{std::random_device()()};
  std::uint64_t operations = 0;
  std::uint64_t overtaken = 0;
  std::uint64_t net_endpoints = 0;
  std::uint32_t keys = 0;
};

Shim& shim() {
  static auto* const made = new Shim;
  return *made;
}

auto locked() { return std::unique_lock(shim().mutex); }
Object& object(const void* address) { return shim().objects[address]; }
bool poses_over_tcp() { return !shim().posed.empty() && !shim().over_verbs; }

std::string real_provider() {
  if (shim().over_verbs) return "verbs;ofi_rxm";
  return real<decltype(fi_version)>("fi_version")() < FI_VERSION(1, 18) ? "net" : "tcp";
}

fi_info* real_info(fi_info* info) {
  return shim().posed.empty() ? info : shim().real_infos.at(info->domain_attr->name);
}

void rename(char*& name, const std::string& to) {
  std::free(name);
  name = strdup(to.c_str());
}

int close_object(fid* closed) {
  const auto lock = locked();
  for (auto& [address, other] : shim().objects) {
    if (other.bound_to != closed) continue;
    require(!other.descriptor, "memory is unbound before its endpoint is closed");
    other.bound_to = nullptr;
  }
  const int status = object(closed).common.original->close(closed);
  require(status == 0, "nothing is closed while it is in use");
  shim().objects.erase(closed);
  return status;
}

fi_ops& track(fid& opened) {
  fi_ops& table = object(&opened).common.install(opened.ops);
  table.close = close_object;
  return table;
}

// Transmits.

void check_local_memory(const iovec* parts, void** descriptors, std::size_t count) {
  require(shim().posed != "cxi" || count == 1, "an operation has one local segment");
  for (std::size_t index = 0; index < count && shim().posed == "efa"; ++index) {
    const auto covers = [&](const auto& entry) {
      const auto [base, length] = entry.second.range;
      const auto offset =
          static_cast<std::size_t>(static_cast<char*>(parts[index].iov_base) - static_cast<char*>(base));
      return entry.second.descriptor == descriptors[index] && offset < length &&
             parts[index].iov_len <= length - offset;
    };
    require(std::ranges::any_of(shim().objects, covers), "local memory comes with its descriptor");
  }
}

/// Copies what the message points at, since the caller may reuse that at once.
template <class Message, class Post>
ssize_t hold(fid_ep* endpoint, const Message& message, unsigned most_polls, Post post) {
  check_local_memory(message.msg_iov, message.desc, message.iov_count);
  const auto later = [copy = message, post, parts = std::vector(message.msg_iov, message.msg_iov + message.iov_count),
                      descriptors = std::vector(message.desc, message.desc + message.iov_count)]() mutable {
    copy.msg_iov = parts.data();
    copy.desc = descriptors.data();
    return post(copy);
  };
  const auto polls = static_cast<unsigned>(shim().random() % (most_polls + 1));
  object(endpoint).held.push_back({polls, ++shim().operations, later});
  return 0;
}

template <auto fi_ops_rma::* kFunction>
ssize_t hold_rma(fid_ep* endpoint, const fi_msg_rma* message, std::uint64_t flags) {
  const auto lock = locked();
  require(message->rma_iov_count == 1, "an operation has one remote segment");
  require(kFunction == &fi_ops_rma::readmsg || (flags & FI_DELIVERY_COMPLETE), "a write completes when it is visible");
  return hold(endpoint, *message, 4, [endpoint, flags, remote = *message->rma_iov](fi_msg_rma copy) {
    copy.rma_iov = &remote;
    return (object(endpoint).rma.original->*kFunction)(endpoint, &copy, flags);
  });
}

// A message is held for less long than a write, so that it would overtake the bytes that it announces.
ssize_t hold_send(fid_ep* endpoint, const fi_msg* message, std::uint64_t flags) {
  const auto lock = locked();
  return hold(endpoint, *message, 1, [endpoint, flags](const fi_msg& copy) {
    return object(endpoint).messages.original->sendmsg(endpoint, &copy, flags);
  });
}

ssize_t post_receive(fid_ep* endpoint, const fi_msg* message, std::uint64_t flags) {
  const auto lock = locked();
  check_local_memory(message->msg_iov, message->desc, message->iov_count);
  return object(endpoint).messages.original->recvmsg(endpoint, message, flags);
}

ssize_t release_some(Object& endpoint) {
  std::ranges::shuffle(endpoint.held, shim().random);
  ssize_t status = 0;
  std::erase_if(endpoint.held, [&](HeldOperation& operation) {
    if (operation.polls_left > 0) return --operation.polls_left, false;
    if (status != 0 || (status = operation.post()) != 0) return false;
    if (operation.number < endpoint.newest_posted) ++shim().overtaken;
    endpoint.newest_posted = std::max(endpoint.newest_posted, operation.number);
    return true;
  });
  return status == -FI_EAGAIN ? 0 : status;
}

// Completion queues. The provider reads one with a count of 0 from inside its own calls.

ssize_t read_queue(fid_cq* queue, void* entries, std::size_t count) {
  const auto lock = locked();
  fid* const endpoint = object(queue).bound_to;
  if (const ssize_t failure = endpoint && count > 0 ? release_some(object(endpoint)) : 0) return failure;
  return object(queue).queue.original->read(queue, entries, count);
}

int try_wait(fid_fabric* fabric, fid** queues, int count) {
  const auto lock = locked();
  fid* const endpoint = object(queues[0]).bound_to;
  if (endpoint && !object(endpoint).held.empty()) return -FI_EAGAIN;
  return object(fabric).fabric.original->trywait(fabric, queues, count);
}

int open_queue(fid_domain* domain, fi_cq_attr* attributes, fid_cq** queue, void* context) {
  const auto lock = locked();
  if (poses_over_tcp() && attributes->wait_obj != FI_WAIT_NONE) return -FI_ENOSYS;
  if (const int status = object(domain).domain.original->cq_open(domain, attributes, queue, context)) return status;
  track((*queue)->fid);
  object(*queue).queue.install((*queue)->ops).read = read_queue;
  return 0;
}

// Endpoints. The provider opens connected ones for itself.

int open_endpoint(fid_domain* domain, fi_info* info, fid_ep** opened, void* context) {
  const auto lock = locked();
  const auto open = object(domain).domain.original->endpoint;
  if (info->ep_attr->type != FI_EP_RDM) return open(domain, info, opened, context);
  if (const int status = open(domain, real_info(info), opened, context)) return status;
  if (real_provider() == "net") ++shim().net_endpoints;
  fid_ep* const endpoint = *opened;
  track(endpoint->fid).bind = [](fid* self, fid* other, std::uint64_t flags) {
    const auto inner = locked();
    if (other->fclass == FI_CLASS_CQ) object(other).bound_to = self;
    return object(self).common.original->bind(self, other, flags);
  };
  fi_ops_rma& rma = object(endpoint).rma.install(endpoint->rma);
  rma.writemsg = hold_rma<&fi_ops_rma::writemsg>;
  rma.readmsg = hold_rma<&fi_ops_rma::readmsg>;
  fi_ops_msg& messages = object(endpoint).messages.install(endpoint->msg);
  messages.sendmsg = hold_send;
  messages.recvmsg = post_receive;
  return 0;
}

// Registrations.

void hide_key_until_enabled(fid_mr& region, fi_ops& table) {
  object(&region).key = std::exchange(region.key, FI_KEY_NOTAVAIL);
  table.bind = [](fid* self, fid* endpoint, std::uint64_t /*flags*/) {
    const auto lock = locked();
    require(!std::exchange(object(self).bound_to, endpoint), "memory is bound to one endpoint");
    return 0;
  };
  table.control = [](fid* self, int command, void* /*argument*/) {
    const auto lock = locked();
    require(command == FI_ENABLE && object(self).bound_to, "memory is bound before it is enabled");
    reinterpret_cast<fid_mr*>(self)->key = object(self).key;
    return 0;
  };
}

int register_memory(fid* domain, const fi_mr_attr* given, std::uint64_t flags, fid_mr** region) {
  const auto lock = locked();
  fi_mr_attr attributes = *given;
  // Offsets into a range that starts at 0 are virtual addresses.
  const iovec from_zero{nullptr, reinterpret_cast<std::size_t>(given->mr_iov->iov_base) + given->mr_iov->iov_len};
  if (poses_over_tcp() && shim().posed == "efa") {
    attributes.mr_iov = &from_zero;
    attributes.requested_key = ++shim().keys;
  } else if (shim().posed == "cxi") {
    // The numbers are those of fi_cxi_ext.h, for match events, optimized regions and the cache of keys.
    constexpr int kFirst = -(0xccc << 16);
    const std::map<int, bool> safe{{kFirst + 3, true}, {kFirst + 5, false}, {kFirst + 7, false}};
    require(object(domain).controls == safe, "the domain is set up so that a closed key is dead");
    attributes.requested_key = std::uint64_t{1} << 63 | std::uint64_t{++shim().keys} << 32;
  }
  if (const int status = object(domain).registration.original->regattr(domain, &attributes, flags, region))
    return status;
  fi_ops& table = track((*region)->fid);
  object(*region).range = *given->mr_iov;
  object(*region).descriptor = (*region)->mem_desc;
  if (shim().posed == "cxi") hide_key_until_enabled(**region, table);
  return 0;
}

int open_domain(fid_fabric* fabric, fi_info* info, fid_domain** opened, void* context) {
  const auto lock = locked();
  if (const int status = object(fabric).fabric.original->domain(fabric, real_info(info), opened, context))
    return status;
  fid_domain* const domain = *opened;
  track(domain->fid).control = [](fid* self, int command, void* argument) {
    const auto inner = locked();
    if (shim().posed != "cxi") return -FI_ENOSYS;
    object(self).controls[command] = *static_cast<bool*>(argument);
    return 0;
  };
  fi_ops_domain& table = object(domain).domain.install(domain->ops);
  table.cq_open = open_queue;
  table.endpoint = open_endpoint;
  if (!shim().posed.empty()) object(domain).registration.install(domain->mr).regattr = register_memory;
  return 0;
}

fi_info* posed_copy(fi_info* info, const std::string& domain) {
  const auto duplicate = real<decltype(fi_dupinfo)>("fi_dupinfo");
  if (!shim().real_infos.contains(domain)) shim().real_infos[domain] = duplicate(info);
  fi_info* copy = duplicate(info);
  rename(copy->fabric_attr->prov_name, shim().posed);
  rename(copy->domain_attr->name, domain);
  if (shim().posed == "cxi") copy->tx_attr->iov_limit = 1;
  if (poses_over_tcp()) {
    const int own_modes = shim().posed == "efa" ? FI_MR_LOCAL | FI_MR_VIRT_ADDR : FI_MR_ENDPOINT;
    copy->domain_attr->mr_mode = own_modes | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
  }
  return copy;
}

}  // namespace

EXPORTED int fi_getinfo(std::uint32_t version, const char* node, const char* service, std::uint64_t flags,
                        const fi_info* hints, fi_info** info) {
  const auto get = real<decltype(fi_getinfo)>("fi_getinfo");
  const char* wanted = hints && hints->fabric_attr ? hints->fabric_attr->prov_name : nullptr;
  if (!wanted || shim().posed != wanted) return get(version, node, service, flags, hints, info);

  const auto lock = locked();
  const auto free_info = real<decltype(fi_freeinfo)>("fi_freeinfo");
  fi_info* real_hints = real<decltype(fi_dupinfo)>("fi_dupinfo")(hints);
  rename(real_hints->fabric_attr->prov_name, real_provider());
  real_hints->addr_format = FI_SOCKADDR_IN;
  fi_info* found = nullptr;
  const int status = shim().over_verbs ? get(version, nullptr, nullptr, 0, real_hints, &found)
                                       : get(version, "127.0.0.1", nullptr, FI_SOURCE, real_hints, &found);
  free_info(real_hints);
  if (status != 0) return status;
  require(real_provider() == found->fabric_attr->prov_name, "libfabric lists the provider that was named first");
  *info = posed_copy(found, shim().posed + "0");
  if (poses_over_tcp() && shim().posed == "efa") (*info)->next = posed_copy(found, "efa1");
  free_info(found);
  return 0;
}

EXPORTED int fi_fabric(fi_fabric_attr* attributes, fid_fabric** opened, void* context) {
  const auto open = real<decltype(fi_fabric)>("fi_fabric");
  const auto lock = locked();
  std::string name = real_provider();
  if (attributes->prov_name != (shim().posed.empty() ? name : shim().posed)) return open(attributes, opened, context);
  fi_fabric_attr renamed = *attributes;
  renamed.prov_name = name.data();
  if (const int status = open(&renamed, opened, context)) return status;
  track((*opened)->fid);
  fi_ops_fabric& table = object(*opened).fabric.install((*opened)->ops);
  table.domain = open_domain;
  table.trywait = try_wait;
  return 0;
}

/// How many operations have been handed to the provider after one that was posted later.
EXPORTED std::uint64_t libfabric_shim_overtaken() {
  const auto lock = locked();
  return shim().overtaken;
}

/// How many endpoints have been opened on the provider `net`, which is used only before libfabric 1.18.
EXPORTED std::uint64_t libfabric_shim_net_endpoints() {
  const auto lock = locked();
  return shim().net_endpoints;
}
