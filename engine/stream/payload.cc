#include "engine/stream/payload.h"

#include <cstring>

#include "engine/os/copy.h"
#include "engine/os/mutex.h"
#include "engine/os/system.h"

namespace crossdock {
namespace {

// The driver's copies to and from the host take no SM, so they run even while the user's kernels fill the GPU. Each run
// costs a call, and so more runs than this go by one kernel.
constexpr std::uint64_t kMostRunsStagedByDriver = 4;

}  // namespace

Payload::Payload(const BackendContext& context, Layout memory, Place place, AccessGuard::Ref access)
    : context_(&context),
      memory_(std::move(memory)),
      place_(place),
      nbytes_(memory_.nbytes()),
      aborted_(!access),
      access_(std::move(access)) {
  if (!aborted_ && !place_.on_gpu()) wire_ = memory_;
}

void Payload::mark_aborted() {
  kernel_.reset();
  chunk_.reset();
  staging_buffer_.reset();
  access_ = {};
  wire_ = {};
  aborted_ = true;
  needs_polling_ = false;
}

void Payload::spill(const Layout& from) {
  os::assert_no_lock_held();
  spilled_ = std::make_unique_for_overwrite<char[]>(nbytes_);
  Layout copy(Pattern::run(os::address_of(spilled_.get()), nbytes_));
  os::copy(from, copy);
  wire_ = std::move(copy);
}

void Payload::release_chunk() {
  if (!chunk_) return;
  spill(wire_);
  chunk_.reset();
}

bool Payload::take_chunk(Staging::Direction direction) {
  if (chunk_) return true;
  chunk_ = context_->staging.take(direction);
  chunk_taken_at_ = Clock::now();
  needs_polling_ = !chunk_;
  if (chunk_) wire_ = Layout(Pattern::run(os::address_of(chunk_.get()), nbytes_));
  return chunk_ != nullptr;
}

bool Payload::hold_buffer(GpuSideChannel::StagingBuffer buffer) {
  staging_buffer_ = std::move(buffer);
  needs_polling_ = !staging_buffer_;
  return staging_buffer_ != nullptr;
}

Layout Payload::packed() const {
  return staging_buffer_ ? Layout(Pattern::run(os::address_of(staging_buffer_.get()), nbytes_)) : wire_;
}

// One kernel usually copies the whole payload. A very scattered payload takes several, one after another.
bool Payload::run_kernel(const Layout& from, const Layout& to) {
  os::assert_no_lock_held();
  needs_polling_ = true;
  try {
    if (kernel_ && !kernel_->done()) return false;
    kernel_.reset();
    if (launched_ == nbytes_) {
      needs_polling_ = false;
      access_ = {};
      return true;
    }
    if (!access_.guard_closed()) {
      const std::uint64_t length = fit_one_copy(memory_, launched_, nbytes_);
      kernel_ = chunk_ && memory_.runs() <= kMostRunsStagedByDriver
                    ? gpu().copy_by_driver(place_.device, from.slice(launched_, length), to.slice(launched_, length))
                    : gpu().copy(place_.device, from.slice(launched_, length), to.slice(launched_, length),
                                 sms_for_host_copy(context_->settings.cuda_max_sms));
      if (kernel_) launched_ += length;
      return false;
    }
  } catch (const std::exception& error) {
    failure_ = error.what();
  }
  mark_aborted();
  return true;
}

bool Payload::prepare(GpuSideChannel* side_channel, bool near_front, bool partly_sent) {
  if (!access_) return true;
  if (access_.guard_closed() && !partly_sent && !kernel_) {
    mark_aborted();
    return true;
  }
  if (side_channel)
    return (staging_buffer_ || (near_front && hold_buffer(side_channel->take(place_.device)))) &&
           run_kernel(memory_, packed());
  if (place_.on_gpu())
    return (chunk_ || (near_front && take_chunk(Staging::Direction::out))) && run_kernel(memory_, wire_);
  if (access_.guard_closed() || (near_front && has_tiny_runs(memory_))) {
    spill(memory_);
    access_ = {};
  }
  return true;
}

void Payload::send_on_side_channel(GpuSideChannel* side_channel) {
  if (staging_buffer_) side_channel->send(std::move(staging_buffer_), nbytes_);
}

bool Payload::receive(ReadBuffer& input) {
  os::assert_no_lock_held();
  if (access_.guard_closed()) mark_aborted();
  if (GpuSideChannel* side_channel = input.side_channel(); side_channel && nbytes_ > 0) {
    if (!hold_buffer(side_channel->receive(nbytes_, aborted_ ? -1 : place_.device))) return false;
    received_ = nbytes_;
  } else if (aborted_) {
    received_ += input.skip(nbytes_ - received_);
  } else if (!place_.on_gpu() || spilled_ || take_chunk(Staging::Direction::in)) {
    received_ = input.fill(wire_, received_);
  }
  return received_ == nbytes_;
}

bool Payload::unpack() {
  os::assert_no_lock_held();
  if (spilled_ && access_.guard_closed()) mark_aborted();
  if (spilled_ && access_) {
    if (!take_chunk(Staging::Direction::in)) return false;
    std::memcpy(chunk_.get(), spilled_.get(), nbytes_);
    spilled_.reset();
  }
  if (access_ && place_.on_gpu() && !run_kernel(packed(), memory_)) return false;
  chunk_.reset();
  staging_buffer_.reset();
  access_ = {};
  return true;
}

}  // namespace crossdock
