#include "engine/rdma/nic_set.h"

#include <unistd.h>

#include <bit>

#include "engine/os/mutex.h"
#include "engine/os/system.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

// MemoryRequest this much takes a fraction of a second, so a peer that waits for a huge pool sees progress.
constexpr std::uint64_t kLargestPiece = 1 << 30;

// By dma-buf, or else by address, which needs the nvidia-peermem module.
std::unique_ptr<MemoryRegion> pin_on_gpu(Nic& nic, int device, const MemoryRequest& plain) {
  gpu().synchronize_copies_to(device, plain.address);
  std::string first_failure;
  try {
    const auto page = static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
    MemoryRequest request = plain;
    request.dma_buf_offset = plain.address % page;
    const std::uint64_t size = (request.dma_buf_offset + plain.size + page - 1) / page * page;
    const os::Fd file(gpu().export_dma_buf(device, plain.address - request.dma_buf_offset, size), "make a dma-buf");
    request.dma_buf = file.get();
    return nic.pin(request);
  } catch (const std::runtime_error& error) {
    first_failure = error.what();
  }
  try {
    return nic.pin(plain);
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
  std::vector<std::unique_ptr<MemoryRegion>> pins;
  bool ready = false;  ///< Guarded by the mutex.
};

struct Registrations {
  std::array<std::shared_ptr<NicSet::Registration>, 2> by_use;
  std::string refusal;
};

NicSet::NicSet(const BackendContext& context, std::vector<Port> ports, Measure measure)
    : blocking_pool_(context.blocking_pool),
      ports_(std::move(ports)),
      measure_(std::move(measure)),
      traffic_(ports_.size()) {
  for (const Port& port : ports_) addresses_.push_back(port.address);
}

std::shared_ptr<const Keys> NicSet::local_keys(const Buffer& buffer) const {
  const std::scoped_lock lock(mutex_);
  if (!buffer.registrations) return nullptr;
  for (const auto& registration : buffer.registrations->by_use) {
    if (registration && registration->ready) return {registration, &registration->local};
  }
  return nullptr;
}

std::string NicSet::refusal(const Buffer& buffer) const {
  const std::scoped_lock lock(mutex_);
  return buffer.registrations ? buffer.registrations->refusal : "";
}

std::shared_ptr<NicSet::Registration> NicSet::begin(const Buffer& buffer) const {
  // Deregistering may block, and a buffer's last user may hold a lock.
  const auto registration = blocking_pool_.destroying_here(std::make_shared<Registration>());
  std::uint64_t piece = kLargestPiece;
  for (const Port& port : ports_) piece = std::min(piece, port.nic->largest_region());
  registration->remote = registration->local = {
      buffer.base, buffer.size, static_cast<unsigned>(std::bit_width(std::max(piece, kLeastPiece)) - 1), ports_.size()};
  registration->remote.generation = os::random<std::uint64_t>();
  return registration;
}

const Keys& NicSet::ensure_registered(const Buffer& buffer, Use use, std::uint64_t piece) {
  os::assert_no_lock_held();
  std::unique_lock lock(mutex_);
  if (!buffer.registrations) buffer.registrations = std::make_shared<Registrations>();
  Registrations& all = *buffer.registrations;
  if (!all.refusal.empty()) throw Error(Fault::failed, all.refusal);
  std::shared_ptr<Registration>& registration = all.by_use[static_cast<std::size_t>(use)];
  if (!registration) registration = begin(buffer);
  if (registration->ready || registration->local.pieces_known() > piece) return registration->remote;

  lock.unlock();
  try {
    pin_next_piece(buffer, use, *registration);
  } catch (const Error& error) {
    lock.lock();
    // A failure on the host is tried again, since other memory may have been unlocked by then.
    if (buffer.place.on_gpu()) all.refusal = error.what();
    registration.reset();
    throw;
  }
  const bool complete = registration->local.complete();
  if (complete) registration->remote.distances = registration->local.distances = measure_(buffer);
  lock.lock();
  registration->ready = complete;
  // Those who use the other keep it. For the rest this one serves, and the memory is locked only once.
  if (complete && use == Use::by_peers) all.by_use[static_cast<std::size_t>(Use::here)].reset();
  return registration->remote;
}

void NicSet::pin_next_piece(const Buffer& buffer, Use use, Registration& registration) const {
  const std::uint64_t offset = registration.local.pieces_known() * registration.local.piece_bytes();
  const MemoryRequest request{buffer.base + offset, std::min(registration.local.piece_bytes(), buffer.size - offset),
                              use == Use::by_peers, buffer.read_only, buffer.peers_read_only};
  for (const Port& port : ports_) {
    registration.pins.push_back(buffer.place.on_gpu() ? pin_on_gpu(*port.nic, buffer.place.device, request)
                                                      : port.nic->pin(request));
    registration.local.keys.push_back(registration.pins.back()->local);
    registration.remote.keys.push_back(registration.pins.back()->remote);
  }
}

void NicSet::add_traffic(std::size_t port, Action action, std::uint64_t bytes) {
  traffic_[port][action == Action::write ? 0 : 1].fetch_add(bytes, std::memory_order_relaxed);
}

void NicSet::count(Stats& stats) const {
  for (std::size_t index = 0; index < ports_.size(); ++index) {
    stats.rdma_ports[addresses_[index].name] = {traffic_[index][0], traffic_[index][1]};
  }
}

}  // namespace crossdock
