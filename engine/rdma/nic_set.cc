#include "engine/rdma/nic_set.h"

#include <unistd.h>

#include <algorithm>
#include <bit>

#include "engine/os/mutex.h"
#include "engine/os/system.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

// Registering this much takes a fraction of a second, so a peer that waits for a huge buffer sees progress.
constexpr std::uint64_t kMaxPieceBytes = 1 << 30;

// Registers GPU memory as a dma-buf, or else by its address, which needs the nvidia-peermem module.
std::unique_ptr<MemoryRegion> register_gpu_memory(Nic& nic, int device, const MemoryRequest& by_address) {
  gpu().synchronize_copies_to(device, by_address.address);
  std::string first_failure;
  try {
    const auto page = static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
    MemoryRequest request = by_address;
    request.dma_buf_offset = by_address.address % page;
    const std::uint64_t size = (request.dma_buf_offset + by_address.size + page - 1) / page * page;
    const os::Fd file(
        gpu().export_dma_buf(device, by_address.address - request.dma_buf_offset, size, Gpu::DmaBufMapping::standard),
        "make a dma-buf");
    request.dma_buf = file.get();
    return nic.register_memory(request);
  } catch (const std::runtime_error& error) {
    first_failure = error.what();
  }
  try {
    return nic.register_memory(by_address);
  } catch (const Error& error) {
    throw Error(Fault::failed, fmt::format("no GPUDirect, by dma-buf ({}) or by peermem ({}); use NVIDIA's open kernel "
                                           "modules, or load nvidia-peermem",
                                           first_failure, error.what()));
  }
}

}  // namespace

struct NicSet::Registration {
  Keys local;
  Keys remote;
  std::vector<std::unique_ptr<MemoryRegion>> regions;
  bool ready = false;  ///< Whether all pieces are registered. Guarded by the mutex.
};

struct Registrations {
  const NicSet* nics = nullptr;
  std::array<std::shared_ptr<NicSet::Registration>, 2> by_use;
  std::string gpu_failure;
};

NicSet::NicSet(const BackendContext& context, std::vector<Port> ports, DistanceFunction distances_to)
    : blocking_pool_(context.blocking_pool),
      ports_(std::move(ports)),
      distances_to_(std::move(distances_to)),
      traffic_(ports_.size()),
      mutex_(context.registrations_mutex) {
  for (const Port& port : ports_) addresses_.push_back(port.address);
}

Registrations* NicSet::registrations_of(const Buffer& buffer) const {
  const auto found = std::ranges::find(buffer.registrations, this, &Registrations::nics);
  return found == buffer.registrations.end() ? nullptr : found->get();
}

std::shared_ptr<const Keys> NicSet::local_keys(const Buffer& buffer) const {
  const std::scoped_lock lock(*mutex_);
  const Registrations* all = registrations_of(buffer);
  if (!all) return nullptr;
  for (const auto& registration : all->by_use) {
    if (registration && registration->ready) return {registration, &registration->local};
  }
  return nullptr;
}

std::string NicSet::gpu_failure(const Buffer& buffer) const {
  const std::scoped_lock lock(*mutex_);
  const Registrations* all = registrations_of(buffer);
  return all ? all->gpu_failure : "";
}

std::shared_ptr<NicSet::Registration> NicSet::make_registration(const Buffer& buffer) const {
  // The registration is destroyed on the blocking pool, because deregistering may block, and a buffer's last user may
  // hold a lock.
  const auto registration = blocking_pool_.destroying_here(std::make_shared<Registration>());
  std::uint64_t piece = kMaxPieceBytes;
  for (const Port& port : ports_) piece = std::min(piece, port.nic->largest_region());
  registration->remote =
      registration->local = {buffer.base, buffer.size,
                             static_cast<unsigned>(std::bit_width(std::max(piece, kMinPieceBytes)) - 1), ports_.size()};
  registration->remote.generation = os::random<std::uint64_t>();
  return registration;
}

const Keys& NicSet::ensure_registered(const Buffer& buffer, Use use, std::uint64_t piece) {
  os::assert_no_lock_held();
  std::unique_lock lock(*mutex_);
  if (!registrations_of(buffer)) buffer.registrations.push_back(std::make_shared<Registrations>(this));
  Registrations& all = *registrations_of(buffer);
  if (!all.gpu_failure.empty()) throw Error(Fault::failed, all.gpu_failure);
  std::shared_ptr<Registration>& registration = all.by_use[static_cast<std::size_t>(use)];
  if (!registration) registration = make_registration(buffer);
  if (registration->ready || registration->local.pieces_known() > piece) return registration->remote;

  lock.unlock();
  try {
    register_next_piece(buffer, use, *registration);
  } catch (const Error& error) {
    lock.lock();
    // A failure in host memory isn't remembered, because other memory may be unlocked before the next attempt.
    if (buffer.place.on_gpu()) all.gpu_failure = error.what();
    registration.reset();
    throw;
  }
  const bool complete = registration->local.complete();
  if (complete) registration->remote.distances = registration->local.distances = distances_to_(buffer);
  lock.lock();
  registration->ready = complete;
  // The new registration serves local use too, so the local one is dropped, and the memory counts only once against the
  // memlock limit. Transfers that still use the local one keep it alive.
  if (complete && use == Use::remote) all.by_use[static_cast<std::size_t>(Use::local)].reset();
  return registration->remote;
}

void NicSet::register_next_piece(const Buffer& buffer, Use use, Registration& registration) const {
  const std::uint64_t offset = registration.local.pieces_known() * registration.local.piece_bytes();
  MemoryRequest request{buffer.base + offset, std::min(registration.local.piece_bytes(), buffer.size - offset),
                        use == Use::remote, buffer.read_only, buffer.peers_read_only};
  request.device = buffer.place.on_gpu() ? buffer.place.device : -1;
  for (const Port& port : ports_) {
    registration.regions.push_back(buffer.place.on_gpu() ? register_gpu_memory(*port.nic, buffer.place.device, request)
                                                         : port.nic->register_memory(request));
    registration.local.keys.push_back(registration.regions.back()->local_key);
    registration.remote.keys.push_back(registration.regions.back()->remote_key);
  }
}

void NicSet::add_traffic(std::size_t port, Action action, std::uint64_t bytes) {
  traffic_[port][action == Action::write ? 0 : 1].fetch_add(bytes, std::memory_order_relaxed);
}

void NicSet::add_stats(Stats& stats) const {
  for (std::size_t index = 0; index < ports_.size(); ++index) {
    // Two backends may drive the same port.
    Stats::Traffic& traffic = stats.rdma_ports[addresses_[index].name];
    traffic.bytes_written += traffic_[index][0];
    traffic.bytes_read += traffic_[index][1];
  }
}

}  // namespace crossdock
