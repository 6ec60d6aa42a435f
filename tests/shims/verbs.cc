// A preloaded library that makes the Soft-RoCE devices of tests/system/vm impose one vendor's rules, as that vendor's
// provider in rdma-core has them. Every byte still goes through Soft-RoCE, so this says nothing of a real NIC's speed
// or firmware.
//
// VERBS_SHIM names the profile, and is read whenever a device is opened. Where the vendor refuses a call that may be
// tried in another way, so does the shim. On any other breach the process aborts, so that no failover can hide it.
// `verbs_shim_value` tells a test how often a call was made, and what it was last given.

#include <arpa/inet.h>
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#define VERBS_SHIM_EXPORT extern "C" __attribute__((visibility("default")))
#define NEXT_DEFINITION(function) reinterpret_cast<decltype(&(function))>(dlsym(RTLD_NEXT, #function))

namespace {

/// What a provider does when it is asked for more inline bytes than it has.
enum class Excess : std::uint8_t { invalid, refused_silently, trimmed };

struct Profile {
  std::string_view name;
  unsigned inline_bytes;
  Excess excess;
  unsigned sges;
  int reads_at_once;  ///< 0 leaves Soft-RoCE's own limit.
  bool infiniband = false;
  bool data_direct = false;
};

constexpr std::array kProfiles = {
    // mlx5 fits a request into 512 bytes, of which the header of a write takes 32.
    Profile{"connectx-infiniband", 476, Excess::invalid, 30, 16, true},
    Profile{"connectx-roce", 476, Excess::invalid, 30, 16, false, true},
    Profile{"broadcom", 96, Excess::refused_silently, 6, 0},
    Profile{"intel", 101, Excess::invalid, 13, 0},
    Profile{"hisilicon", 32, Excess::trimmed, 32, 0},
};

// On InfiniBand each port is a tenant's: a limited member of the default partition, and a full member of two others.
constexpr std::array<std::uint16_t, 4> kPartitions = {0x7fff, 0, 0x8012, 0x8034};

// The LID of rxeN is N + 1. A rail from rxe0 to rxe2 or from rxe1 to rxe3 thus has one end that demands the header.
bool demands_global_header(unsigned lid) { return lid == 1 || lid == 4; }

struct Device {
  const Profile* profile = nullptr;
  unsigned lid = 0;
  ibv_context_ops operations{};
  decltype(verbs_context::query_port) query_port = nullptr;
};

struct QueuePair {
  ibv_qp_cap granted{};
  unsigned outstanding = 0;
  unsigned unsignalled = 0;
  std::deque<unsigned> chains;  ///< How many requests each coming completion frees.
};

struct State {
  std::mutex mutex;
  std::map<ibv_context*, Device> devices;
  std::map<std::pair<ibv_context*, std::uint32_t>, QueuePair> queue_pairs;
  std::map<std::string, long, std::less<>> values;
};

State& state() {
  static auto* const all = new State;
  return *all;
}

// A child may open devices of its own, so it must not inherit a mutex that another thread holds.
__attribute__((constructor)) void unlock_after_forks() {
  const auto unlock = [] { state().mutex.unlock(); };
  pthread_atfork([] { state().mutex.lock(); }, unlock, unlock);
}

void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "verbs shim: %s\n", rule);
  std::abort();
}

const Profile* chosen_profile() {
  const char* name = std::getenv("VERBS_SHIM");  // NOLINT(concurrency-mt-unsafe): tests set it before they open devices
  if (!name || !*name) return nullptr;
  const auto* found = std::ranges::find(kProfiles, name, &Profile::name);
  require(found != kProfiles.end(), "VERBS_SHIM names no profile");
  return found;
}

Device device_of(ibv_context* context) {
  const std::scoped_lock lock(state().mutex);
  return state().devices[context];
}

void count(const char* name) {
  const std::scoped_lock lock(state().mutex);
  ++state().values[name];
}

void record(const char* name, long value) {
  const std::scoped_lock lock(state().mutex);
  state().values[name] = value;
}

template <class Object>
Object* refuse(int number) {
  errno = number;
  return nullptr;
}

int query_port(ibv_context* context, std::uint8_t number, ibv_port_attr* port, std::size_t size) {
  const Device device = device_of(context);
  const int failure = device.query_port(context, number, port, size);
  if (failure != 0 || !device.profile->infiniband) return failure;
  port->link_layer = IBV_LINK_LAYER_INFINIBAND;
  port->lid = static_cast<std::uint16_t>(device.lid);
  port->flags = demands_global_header(device.lid) ? IBV_QPF_GRH_REQUIRED : 0;
  port->pkey_tbl_len = kPartitions.size();
  return 0;
}

int post_send(ibv_qp* pair, ibv_send_wr* first, ibv_send_wr** bad) {
  std::unique_lock lock(state().mutex);
  QueuePair& known = state().queue_pairs.at({pair->context, pair->qp_num});
  for (const ibv_send_wr* request = first; request; request = request->next) {
    require(static_cast<unsigned>(request->num_sge) <= known.granted.max_send_sge,
            "a request has more entries than were granted");
    if ((request->send_flags & IBV_SEND_INLINE) != 0) {
      std::uint64_t bytes = 0;
      for (int index = 0; index < request->num_sge; ++index) bytes += request->sg_list[index].length;
      require(request->opcode != IBV_WR_RDMA_READ, "a read is marked as inline");
      require(bytes <= known.granted.max_inline_data, "a request has more inline bytes than were granted");
      ++state().values["inline requests"];
    }
    require(++known.outstanding <= known.granted.max_send_wr, "a send queue has more requests than were granted");
    ++known.unsignalled;
    if ((request->send_flags & IBV_SEND_SIGNALED) != 0) known.chains.push_back(std::exchange(known.unsignalled, 0));
  }
  ++state().values["ibv_post_send"];
  lock.unlock();
  return device_of(pair->context).operations.post_send(pair, first, bad);
}

int poll_cq(ibv_cq* queue, int most, ibv_wc* completions) {
  const int found = device_of(queue->context).operations.poll_cq(queue, most, completions);
  const std::scoped_lock lock(state().mutex);
  for (const ibv_wc* one = completions; one < completions + found; ++one) {
    if (one->status != IBV_WC_SUCCESS || (one->opcode & IBV_WC_RECV) != 0) continue;
    QueuePair& known = state().queue_pairs.at({queue->context, one->qp_num});
    known.outstanding -= known.chains.at(0);
    known.chains.pop_front();
  }
  return found;
}

ibv_gid ipv4_gid_of(unsigned lid) {
  return {{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 192, 0, 2, static_cast<std::uint8_t>(lid)}};
}

ibv_gid port_gid_of(unsigned lid) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  ibv_gid gid{};
  std::FILE* file =
      std::fopen(("/sys/class/infiniband/rxe" + std::to_string(lid - 1) + "/ports/1/gids/0").c_str(), "re");
  require(file && std::fscanf(file, "%45s", text.data()) == 1 && inet_pton(AF_INET6, text.data(), gid.raw) == 1,
          "no port has that LID");
  std::fclose(file);
  return gid;
}

bool operator==(const ibv_gid& one, const ibv_gid& other) { return std::ranges::equal(one.raw, other.raw); }

// Checks an InfiniBand address, and replaces it with the RoCE address of the same two ports.
void route_by_lid(ibv_context* context, unsigned lid, ibv_ah_attr& address) {
  require(address.is_global != 0 || !(demands_global_header(lid) || demands_global_header(address.dlid)),
          "a port demands the global header");
  const ibv_gid theirs = port_gid_of(address.dlid);
  require(address.is_global == 0 || (address.grh.dgid == theirs && address.grh.sgid_index == 0),
          "the global header names other ports than the LIDs do");
  address.is_global = 1;
  address.grh = {.dgid = ipv4_gid_of(address.dlid), .hop_limit = 1};
  for (ibv_gid ours{}; ibv_query_gid(context, 1, address.grh.sgid_index, &ours) != 0 || ours != ipv4_gid_of(lid);)
    require(++address.grh.sgid_index != 0, "the port has lost its address");
}

// A test gives host memory in place of a GPU's, and a memfd whose name is the dma-buf's mapping.
ibv_mr* register_dma_buf(ibv_pd* domain, std::size_t length, std::uint64_t address, int dma_buf, int access,
                         bool direct) {
  std::array<char, 64> name{};
  require(readlink(("/proc/self/fd/" + std::to_string(dma_buf)).c_str(), name.data(), name.size() - 1) > 0,
          "a dma-buf is closed");
  require(std::string_view(name.data()).starts_with("/memfd:pcie") == direct,
          "the PCIe mapping and Data Direct go together");
  count(direct ? "mlx5dv_reg_dmabuf_mr" : "ibv_reg_dmabuf_mr");
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the address is the test's own memory
  return ibv_reg_mr_iova2(domain, reinterpret_cast<void*>(address), length, address, static_cast<unsigned>(access));
}

}  // namespace

VERBS_SHIM_EXPORT long verbs_shim_value(const char* name) {
  const std::scoped_lock lock(state().mutex);
  return state().values[name];
}

// Sysfs must give the same link layer as the device does. C++ streams open their files with this.
VERBS_SHIM_EXPORT std::FILE* fopen64(const char* path, const char* mode) {
  const std::string_view name = path;
  const bool is_link_layer = name.starts_with("/sys/class/infiniband/") && name.ends_with("/link_layer");
  if (!is_link_layer || !chosen_profile() || !chosen_profile()->infiniband) return NEXT_DEFINITION(fopen64)(path, mode);
  constexpr std::string_view kText = "InfiniBand\n";
  const int file = memfd_create("link_layer", MFD_CLOEXEC);
  require(pwrite(file, kText.data(), kText.size(), 0) == std::ssize(kText), "a memfd can't be written");
  return fdopen(file, "r");
}

VERBS_SHIM_EXPORT ibv_context* ibv_open_device(ibv_device* listed) {
  ibv_context* context = NEXT_DEFINITION(ibv_open_device)(listed);
  if (!context) return nullptr;
  verbs_context* extended = verbs_get_ctx(context);
  const auto lid =
      static_cast<unsigned>(std::strtoul(ibv_get_device_name(listed) + std::strlen("rxe"), nullptr, 10) + 1);
  const std::scoped_lock lock(state().mutex);
  state().devices[context] = {chosen_profile(), lid, context->ops, extended->query_port};
  if (!state().devices[context].profile) return context;
  context->ops.post_send = post_send;
  context->ops.poll_cq = poll_cq;
  extended->query_port = query_port;
  return context;
}

VERBS_SHIM_EXPORT int ibv_query_device(ibv_context* context, ibv_device_attr* attributes) {
  const int failure = NEXT_DEFINITION(ibv_query_device)(context, attributes);
  const Profile* profile = device_of(context).profile;
  if (failure != 0 || !profile) return failure;
  attributes->max_sge = attributes->max_sge_rd = static_cast<int>(profile->sges);
  if (profile->reads_at_once > 0) attributes->max_qp_rd_atom = attributes->max_qp_init_rd_atom = profile->reads_at_once;
  return 0;
}

VERBS_SHIM_EXPORT int ibv_query_pkey(ibv_context* context, std::uint8_t port, int index, __be16* key) {
  const Profile* profile = device_of(context).profile;
  if (!profile || !profile->infiniband) return NEXT_DEFINITION(ibv_query_pkey)(context, port, index, key);
  *key = htons(kPartitions.at(static_cast<std::size_t>(index)));
  return 0;
}

VERBS_SHIM_EXPORT ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
  count("ibv_create_comp_channel");
  return NEXT_DEFINITION(ibv_create_comp_channel)(context);
}

VERBS_SHIM_EXPORT ibv_qp* ibv_create_qp(ibv_pd* domain, ibv_qp_init_attr* wanted) {
  count("ibv_create_qp");
  const Profile* profile = device_of(domain->context).profile;
  if (!profile) return NEXT_DEFINITION(ibv_create_qp)(domain, wanted);
  ibv_qp_cap granted = wanted->cap;
  const bool too_much_inline = granted.max_inline_data > profile->inline_bytes && profile->excess != Excess::trimmed;
  if (too_much_inline || std::max(granted.max_send_sge, granted.max_recv_sge) > profile->sges) {
    count("refused queue pairs");
    return refuse<ibv_qp>(profile->excess == Excess::refused_silently ? 0 : EINVAL);
  }
  granted.max_inline_data = std::min(granted.max_inline_data, profile->inline_bytes);
  ibv_qp* pair = NEXT_DEFINITION(ibv_create_qp)(domain, wanted);
  wanted->cap = granted;
  const std::scoped_lock lock(state().mutex);
  if (pair) state().queue_pairs[{pair->context, pair->qp_num}] = {granted};
  return pair;
}

VERBS_SHIM_EXPORT int ibv_modify_qp(ibv_qp* pair, ibv_qp_attr* given, int fields) {
  const Device device = device_of(pair->context);
  const bool infiniband = device.profile && device.profile->infiniband;
  ibv_qp_attr attributes = *given;
  if ((fields & IBV_QP_TIMEOUT) != 0) record("timeout", attributes.timeout);
  if ((fields & IBV_QP_PKEY_INDEX) != 0 && infiniband) {
    const std::uint16_t key = kPartitions.at(std::exchange(attributes.pkey_index, 0));
    require(key > 0x8000, "two limited members of a partition can't talk");
    record("pkey", key);
  }
  if ((fields & IBV_QP_AV) != 0) {
    record("global header", attributes.ah_attr.is_global);
    record("traffic class", attributes.ah_attr.grh.traffic_class);
    record("service level", attributes.ah_attr.sl);
    if (infiniband) route_by_lid(pair->context, device.lid, attributes.ah_attr);
  }
  if (const int most = device.profile ? device.profile->reads_at_once : 0; most > 0) {
    require((fields & IBV_QP_MAX_QP_RD_ATOMIC) == 0 || attributes.max_rd_atomic <= most,
            "too many reads may be sent at once");
    require((fields & IBV_QP_MAX_DEST_RD_ATOMIC) == 0 || attributes.max_dest_rd_atomic <= most,
            "too many reads may be served at once");
  }
  return NEXT_DEFINITION(ibv_modify_qp)(pair, &attributes, fields);
}

VERBS_SHIM_EXPORT ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* domain, std::uint64_t /*offset*/, std::size_t length,
                                            std::uint64_t address, int dma_buf, int access) {
  return register_dma_buf(domain, length, address, dma_buf, access, false);
}

VERBS_SHIM_EXPORT ibv_mr* mlx5dv_reg_dmabuf_mr(ibv_pd* domain, std::uint64_t /*offset*/, std::size_t length,
                                               std::uint64_t address, int dma_buf, int access, int mlx5_access) {
  const Profile* profile = device_of(domain->context).profile;
  if (!profile || !profile->data_direct) return refuse<ibv_mr>(EOPNOTSUPP);
  return register_dma_buf(domain, length, address, dma_buf, access, mlx5_access == 1);
}

VERBS_SHIM_EXPORT int mlx5dv_get_data_direct_sysfs_path(ibv_context* context, char* path, std::size_t size) {
  const Device device = device_of(context);
  if (!device.profile || !device.profile->data_direct) return ENODEV;
  const int length = std::snprintf(path, size, "/devices/pci0008:00/0008:00:00.0/0008:%02x:00.0", device.lid);
  return static_cast<std::size_t>(length) < size ? 0 : ENOSPC;
}
