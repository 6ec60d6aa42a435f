#include "engine/rdma/nic_set.h"

#include <algorithm>
#include <bit>

#include "engine/os/log.h"
#include "engine/os/mutex.h"
#include "engine/os/text.h"
#include "engine/rdma/gpu_piece.h"

namespace crossdock {
namespace {

// Registering this much takes a fraction of a second, so a peer that waits for a huge buffer sees progress.
constexpr std::uint64_t kMaxPieceBytes = 1 << 30;

}  // namespace

/// Only the blocking pool changes a registration.
struct NicSet::Registration {
  Registration(const Buffer& buffer, unsigned piece_bits, std::size_t nics, const Distances& distances)
      : local(buffer.base, buffer.size, piece_bits, nics, distances),
        remote(buffer.base, buffer.size, piece_bits, nics, distances),
        regions(nics) {}

  bool ready() const { return local.present() != 0; }

  void publish(std::size_t nic) const {
    std::vector<MemoryKey> local_keys;
    std::vector<MemoryKey> remote_keys;
    bool needs_flush = false;
    for (const auto& region : regions[nic]) {
      local_keys.push_back(region->local_key);
      remote_keys.push_back(region->remote_key);
      needs_flush |= region->needs_flush;
    }
    remote.add(nic, std::move(remote_keys));
    local.add(nic, std::move(local_keys), needs_flush);
  }

  void refuse(std::size_t nic, const std::exception& why) {
    regions[nic].clear();
    under_way &= ~nic_bit(nic);
    local.refuse(nic_bit(nic));
    remote.refuse(nic_bit(nic));
    refusals.emplace_back(nic, why.what());
  }

  const Keys local;
  const Keys remote;
  std::vector<std::vector<std::unique_ptr<MemoryRegion>>> regions;  ///< By NIC, and then by piece.
  NicMask under_way = 0;  ///< These NICs have registered the pieces before `next_piece`.
  std::uint64_t next_piece = 0;
  std::vector<std::pair<std::size_t, std::string>> refusals;  ///< Each NIC that has refused, with its reason.
};

struct Registrations {
  /// The registration for peers serves local use too, once it is ready.
  std::shared_ptr<NicSet::Registration>& serving(NicSet::Use use) {
    return use == NicSet::Use::remote || (remote && remote->ready()) ? remote : local;
  }

  const NicSet* nics = nullptr;
  std::shared_ptr<NicSet::Registration> local;
  std::shared_ptr<NicSet::Registration> remote;
  std::string gpu_failure;
};

NicSet::NicSet(const BackendContext& context, std::vector<Port> ports, DistanceFunction distances_to)
    : blocking_pool_(context.blocking_pool),
      ports_(PortTable::start(context, std::move(ports))),
      distances_to_(std::move(distances_to)),
      traffic_(addresses().size()),
      mutex_(context.registrations_mutex) {}

Registrations* NicSet::registrations_of(const Buffer& buffer) const {
  const auto found = std::ranges::find(buffer.registrations, this, &Registrations::nics);
  return found == buffer.registrations.end() ? nullptr : found->get();
}

std::shared_ptr<const Keys> NicSet::local_keys(const Buffer& buffer) const {
  const std::scoped_lock lock(*mutex_);
  Registrations* all = registrations_of(buffer);
  if (!all) return nullptr;
  const std::shared_ptr<Registration>& registration = all->serving(Use::local);
  if (!registration || !registration->ready()) return nullptr;
  return {registration, &registration->local};
}

const Keys& NicSet::remote_keys(const Buffer& buffer) const {
  const std::scoped_lock lock(*mutex_);
  return registrations_of(buffer)->remote->remote;
}

std::string NicSet::gpu_failure(const Buffer& buffer) const {
  const std::scoped_lock lock(*mutex_);
  const Registrations* all = registrations_of(buffer);
  return all ? all->gpu_failure : "";
}

std::shared_ptr<NicSet::Registration> NicSet::make_registration(const Buffer& buffer) const {
  const std::size_t nics = addresses().size();
  std::uint64_t piece = kMaxPieceBytes;
  for (std::size_t nic = 0; nic < nics; ++nic) piece = std::min(piece, port(nic).nic->largest_region());
  const auto piece_bits = static_cast<unsigned>(std::bit_width(std::max(piece, kMinPieceBytes)) - 1);
  // The registration is destroyed on the blocking pool, because deregistering may block, and a buffer's last user may
  // hold a lock.
  return blocking_pool_.destroying_here(
      std::make_shared<Registration>(buffer, piece_bits, nics, distances_to_(buffer)));
}

bool NicSet::ensure_registered(const Buffer& buffer, Use use, NicMask also) {
  os::assert_no_lock_held();
  std::unique_lock lock(*mutex_);
  if (!registrations_of(buffer)) buffer.registrations.push_back(std::make_shared<Registrations>(this));
  Registrations& all = *registrations_of(buffer);
  if (!all.gpu_failure.empty()) throw Error(Fault::failed, all.gpu_failure);
  std::shared_ptr<Registration>& slot = all.serving(use);
  std::shared_ptr<Registration> registration = slot;
  lock.unlock();

  also &= first_nics(addresses().size());
  const auto is_done = [&] { return registration->ready() && registration->local.missing(also) == 0; };
  if (!registration) registration = make_registration(buffer);
  if (is_done()) return true;
  try {
    if (registration->under_way == 0) {
      registration->next_piece = 0;
      registration->under_way =
          registration->local.missing(also) | (registration->ready() ? 0 : nearest_untried(buffer, *registration));
    }
    register_next_piece(buffer, &slot == &all.remote ? Use::remote : Use::local, *registration);
  } catch (const Error& error) {
    lock.lock();
    // A failure in host memory isn't remembered, because other memory may be unlocked before the next attempt.
    if (buffer.place.on_gpu()) all.gpu_failure = error.what();
    slot.reset();
    throw;
  }
  if (registration->ready()) warn_of_refusals(*registration);
  const bool done = is_done();
  lock.lock();
  slot = std::move(registration);
  // The local registration is dropped once it isn't needed, so that the memory counts only once against the memlock
  // limit. Transfers that still use it keep it alive.
  if (all.remote && all.remote->ready()) all.local.reset();
  return done;
}

// Throws if there is none.
NicMask NicSet::nearest_untried(const Buffer& buffer, const Registration& registration) const {
  const Distances& distances = registration.local.distances;
  const NicMask nearest = nearest_nics(distances, registration.local.missing(active_nics(addresses())));
  const auto is_far = [&] { return distances[static_cast<std::size_t>(std::countr_zero(nearest))] >= kFarDistance; };
  if (nearest != 0 && !(buffer.place.on_gpu() && is_far())) return nearest;
  throw Error(Fault::failed, registration.refusals.empty()
                                 ? "every NIC is on another NUMA node than the GPU, which is too far for GPUDirect"
                                 : registration.refusals.front().second);
}

void NicSet::register_next_piece(const Buffer& buffer, Use use, Registration& registration) const {
  const Keys& keys = registration.local;
  const std::uint64_t offset = registration.next_piece * keys.piece_bytes();
  const MemoryRequest request{.address = buffer.base + offset,
                              .size = std::min(keys.piece_bytes(), buffer.size - offset),
                              .for_peers = use == Use::remote,
                              .read_only = buffer.read_only,
                              .peers_read_only = buffer.peers_read_only,
                              .device = buffer.place.on_gpu() ? buffer.place.device : -1};
  std::optional<GpuPiece> on_gpu;
  if (buffer.place.on_gpu()) on_gpu.emplace(request, std::bind_front(&Gpu::export_dma_buf, &gpu(), request.device));

  const bool is_last = ++registration.next_piece == keys.pieces();
  for (std::size_t index = 0; index < keys.nics; ++index) {
    if ((registration.under_way & nic_bit(index)) == 0) continue;
    Nic& nic = *port(index).nic;
    try {
      if (on_gpu) gpu().synchronize_copies_to(request.device, request.address);
      // Data Direct leads to the PCIe switch of one GPU, and is of no use to the others.
      const bool data_direct = nic.has_data_direct() && keys.distances[index] < kRootComplexDistance;
      registration.regions[index].push_back(on_gpu ? on_gpu->register_with(nic, data_direct)
                                                   : nic.register_memory(request));
      if (is_last) registration.publish(index);
    } catch (const std::runtime_error& error) {
      registration.refuse(index, error);
    }
  }
  if (is_last) registration.under_way = 0;
}

void NicSet::warn_of_refusals(const Registration& registration) {
  for (const auto& [nic, reason] : registration.refusals) {
    if ((std::exchange(warned_of_, warned_of_ | nic_bit(nic)) & nic_bit(nic)) != 0) continue;
    log(LogLevel::warning,
        fmt::format("{} can't reach some memory, which other NICs will carry: {}", addresses()[nic].name, reason));
  }
}

void NicSet::add_traffic(std::size_t port, Action action, std::uint64_t bytes) {
  traffic_[port][action == Action::write ? 0 : 1].fetch_add(bytes, std::memory_order_relaxed);
}

void NicSet::add_stats(Stats& stats) const {
  const std::vector<NicAddress>& all = addresses();
  for (std::size_t index = 0; index < all.size(); ++index) {
    if (!all[index].active) continue;
    // Two backends may drive the same port.
    Stats::Traffic& traffic = stats.rdma_ports[all[index].name];
    traffic.bytes_written += traffic_[index][0];
    traffic.bytes_read += traffic_[index][1];
  }
}

}  // namespace crossdock
