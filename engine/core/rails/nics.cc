#include "engine/core/rails/nics.h"

#include <unistd.h>

#include <bit>

#include "engine/os/system.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

// Pinning this much takes a fraction of a second, so a peer that waits for a huge pool sees progress.
constexpr std::uint64_t kLargestPiece = 1 << 30;

// By dma-buf, or else by address, which needs the nvidia-peermem module.
std::unique_ptr<MemoryKey> pin_on_gpu(Nic& nic, int device, const Pinning& plain) {
  gpu().synchronize_copies_to(device, plain.address);
  std::string first_failure;
  try {
    const auto page = static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
    Pinning pinning = plain;
    pinning.dma_buf_offset = plain.address % page;
    const std::uint64_t size = (pinning.dma_buf_offset + plain.size + page - 1) / page * page;
    const os::Fd file(gpu().export_dma_buf(device, plain.address - pinning.dma_buf_offset, size), "make a dma-buf");
    pinning.dma_buf = file.get();
    return nic.pin(pinning);
  } catch (const std::runtime_error& error) {
    first_failure = error.what();
  }
  try {
    return nic.pin(plain);
  } catch (const Error& error) {
    throw Error(Fault::failed, cat("no GPUDirect, by dma-buf (", first_failure, ") or by peermem (", error.what(),
                                   "); use NVIDIA's open kernel modules, or load nvidia-peermem"));
  }
}

}  // namespace

struct Nics::Enrolment {
  Keys local;
  Keys remote;
  std::vector<std::unique_ptr<MemoryKey>> pins;
  bool ready = false;  ///< Guarded by the mutex.
};

struct Registrations {
  std::array<std::shared_ptr<Nics::Enrolment>, 2> by_use;
  std::string refusal;
};

Nics::Nics(const BackendContext& context, std::vector<Port> ports, Measure measure)
    : chores_(context.chores), ports_(std::move(ports)), measure_(std::move(measure)), traffic_(ports_.size()) {
  for (const Port& port : ports_) addresses_.push_back(port.address);
}

std::shared_ptr<const Keys> Nics::local_keys(const Buffer& buffer) const {
  const std::scoped_lock lock(mutex_);
  if (!buffer.registrations) return nullptr;
  for (const auto& enrolment : buffer.registrations->by_use) {
    if (enrolment && enrolment->ready) return {enrolment, &enrolment->local};
  }
  return nullptr;
}

std::string Nics::refusal(const Buffer& buffer) const {
  const std::scoped_lock lock(mutex_);
  return buffer.registrations ? buffer.registrations->refusal : "";
}

std::shared_ptr<Nics::Enrolment> Nics::begin(const Buffer& buffer) const {
  // Unpinning may block, and a buffer's last user may hold the endpoint's lock.
  const std::shared_ptr<Enrolment> enrolment(new Enrolment, [&chores = chores_, birth = os::Birth()](Enrolment* ended) {
    if (!birth.inherited()) chores.post([kept = std::shared_ptr<Enrolment>(ended)] {});
  });
  std::uint64_t piece = kLargestPiece;
  for (const Port& port : ports_) piece = std::min(piece, port.nic->largest_pinning());
  enrolment->remote = enrolment->local = {
      buffer.base, buffer.size, static_cast<unsigned>(std::bit_width(std::max(piece, kLeastPiece)) - 1), ports_.size()};
  enrolment->remote.generation = os::random<std::uint64_t>();
  return enrolment;
}

const Keys& Nics::enrol(const Buffer& buffer, Use use, std::uint64_t piece) {
  std::unique_lock lock(mutex_);
  if (!buffer.registrations) buffer.registrations = std::make_shared<Registrations>();
  Registrations& all = *buffer.registrations;
  if (!all.refusal.empty()) throw Error(Fault::failed, all.refusal);
  std::shared_ptr<Enrolment>& enrolment = all.by_use[static_cast<std::size_t>(use)];
  if (!enrolment) enrolment = begin(buffer);
  if (enrolment->ready || enrolment->local.pieces_known() > piece) return enrolment->remote;

  lock.unlock();
  try {
    pin_next_piece(buffer, use, *enrolment);
  } catch (const Error& error) {
    lock.lock();
    // A failure on the host is tried again, since other memory may have been unlocked by then.
    if (buffer.place.on_gpu()) all.refusal = error.what();
    enrolment.reset();
    throw;
  }
  const bool complete = enrolment->local.complete();
  if (complete) enrolment->remote.distances = enrolment->local.distances = measure_(buffer);
  lock.lock();
  enrolment->ready = complete;
  // Those who use the other keep it. For the rest this one serves, and the memory is locked only once.
  if (complete && use == Use::by_peers) all.by_use[static_cast<std::size_t>(Use::here)].reset();
  return enrolment->remote;
}

void Nics::pin_next_piece(const Buffer& buffer, Use use, Enrolment& enrolment) const {
  const std::uint64_t offset = enrolment.local.pieces_known() * enrolment.local.piece_bytes();
  const Pinning pinning{buffer.base + offset, std::min(enrolment.local.piece_bytes(), buffer.size - offset),
                        use == Use::by_peers, buffer.read_only, buffer.peers_read_only};
  for (const Port& port : ports_) {
    enrolment.pins.push_back(buffer.place.on_gpu() ? pin_on_gpu(*port.nic, buffer.place.device, pinning)
                                                   : port.nic->pin(pinning));
    enrolment.local.keys.push_back(enrolment.pins.back()->local);
    enrolment.remote.keys.push_back(enrolment.pins.back()->remote);
  }
}

void Nics::add_traffic(std::size_t port, Action action, std::uint64_t bytes) {
  traffic_[port][action == Action::write ? 0 : 1].fetch_add(bytes, std::memory_order_relaxed);
}

void Nics::count(Stats& stats) const {
  for (std::size_t index = 0; index < ports_.size(); ++index) {
    stats.rdma_ports[addresses_[index].name] = {traffic_[index][0], traffic_[index][1]};
  }
}

}  // namespace crossdock
