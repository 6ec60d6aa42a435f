#include "engine/stream/payload.h"

#include <cstring>

#include "engine/compression/format.h"
#include "engine/compression/frame.h"
#include "engine/device/waiting_kernels.h"
#include "engine/os/copy.h"
#include "engine/os/mutex.h"
#include "engine/os/system.h"

namespace crossdock {
namespace {

// The driver's copies to and from the host take no SM, so they run even while the user's kernels fill the GPU. Each run
// costs a call, and so more runs than this go by one kernel.
constexpr std::uint64_t kMostRunsStagedByDriver = 4;

// The codec takes a payload in one kernel. That would find no room beside kernels that wait for a later message.
bool suits_codec_kernel(const Layout& memory) {
  return !WaitingKernels::may_exist() && fit_one_copy(memory, 0, memory.nbytes()) == memory.nbytes();
}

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

void Payload::expect_frame(std::uint64_t nbytes) {
  frame_bytes_ = nbytes;
  if (!aborted_ && !place_.on_gpu()) wire_ = allocate(nbytes);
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

void Payload::mark_damaged() {
  mark_aborted();
  damaged_ = true;
}

Layout Payload::allocate(std::uint64_t nbytes) {
  spilled_ = std::make_unique_for_overwrite<char[]>(nbytes);
  return Layout(Pattern::run(os::address_of(spilled_.get()), nbytes));
}

void Payload::spill(const Layout& from) {
  os::assert_no_lock_held();
  Layout copy = allocate(from.nbytes());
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
  if (chunk_) wire_ = Layout(Pattern::run(os::address_of(chunk_.get()), wire_bytes()));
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

// One kernel usually copies the whole payload. A very scattered payload takes several, one after another, and is never
// given to the codec's kernels.
bool Payload::run_kernel(Kernel kind, const Layout& from, const Layout& to) {
  os::assert_no_lock_held();
  needs_polling_ = true;
  try {
    if (kernel_ && !kernel_->done()) return false;
    if (kernel_ && kind == Kernel::decompress && kernel_->value() != 0) {
      mark_damaged();
      return true;
    }
    kernel_.reset();
    if (launched_ == nbytes_) {
      needs_polling_ = false;
      return true;
    }
    if (!access_.guard_closed()) {
      const std::uint64_t length = fit_one_copy(memory_, launched_, nbytes_);
      const unsigned sms = sms_for_host_copy(context_->settings.cuda_max_sms);
      if (kind == Kernel::compress) {
        kernel_ = gpu().compress(place_.device, from, {chunk_.get(), max_frame_bytes_}, sms);
      } else if (kind == Kernel::decompress) {
        kernel_ = gpu().decompress(place_.device, chunk_.get(), to, sms);
      } else if (chunk_ && WaitingKernels::may_exist() && memory_.runs() <= kMostRunsStagedByDriver) {
        kernel_ = gpu().copy_by_driver(place_.device, from.slice(launched_, length), to.slice(launched_, length));
      } else {
        kernel_ = gpu().copy(place_.device, from.slice(launched_, length), to.slice(launched_, length), sms);
      }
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
  if (place_.on_gpu()) {
    const bool done = side_channel
                          ? (staging_buffer_ || (near_front && hold_buffer(side_channel->take(place_.device)))) &&
                                run_kernel(Kernel::copy, memory_, packed())
                          : prepare_on_gpu(near_front);
    if (done) access_ = {};
    return done;
  }
  if (max_frame_bytes_ > 0) {
    if (!near_front) return false;
    compress_on_host();
  }
  if (access_ && (access_.guard_closed() || (near_front && has_tiny_runs(memory_)))) {
    spill(memory_);
    access_ = {};
  }
  return true;
}

void Payload::compress_on_host() {
  os::assert_no_lock_held();
  const Layout room = allocate(std::exchange(max_frame_bytes_, 0));
  frame_bytes_ = compression::compress(memory_, {spilled_.get(), room.nbytes()});
  if (frame_bytes_ == 0) return spilled_.reset();
  wire_ = room.slice(0, frame_bytes_);
  access_ = {};
}

bool Payload::prepare_on_gpu(bool near_front) {
  if (!chunk_ && !(near_front && take_chunk(Staging::Direction::out))) return false;
  if (max_frame_bytes_ > 0 && launched_ == 0 && !suits_codec_kernel(memory_)) max_frame_bytes_ = 0;
  if (max_frame_bytes_ > compression::index_bytes(nbytes_)) {
    if (!run_kernel(Kernel::compress, memory_, wire_)) return false;
    if (aborted_) return true;
    frame_bytes_ = compression::pad({chunk_.get(), std::exchange(max_frame_bytes_, 0)}, nbytes_);
    if (frame_bytes_ > 0) {
      wire_ = wire_.slice(0, frame_bytes_);
      return true;
    }
    launched_ = 0;
  }
  return run_kernel(Kernel::copy, memory_, wire_);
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
    received_ += input.skip(wire_bytes() - received_);
  } else if (!place_.on_gpu() || spilled_ || take_chunk(Staging::Direction::in)) {
    received_ = input.fill(wire_, received_);
  }
  return received_ == wire_bytes();
}

bool Payload::move_to_chunk() {
  if (!take_chunk(Staging::Direction::in)) return false;
  std::memcpy(chunk_.get(), spilled_.get(), wire_bytes());
  spilled_.reset();
  return true;
}

void Payload::check_frame_for_gpu() {
  const std::string_view frame(chunk_.get(), frame_bytes_);
  if (suits_codec_kernel(memory_)) {
    if (!compression::has_valid_index(frame, nbytes_)) mark_damaged();
  } else if (compression::decompress(frame, allocate(nbytes_))) {
    frame_bytes_ = 0;
    move_to_chunk();
    wire_ = Layout(Pattern::run(os::address_of(chunk_.get()), nbytes_));
  } else {
    mark_damaged();
  }
}

bool Payload::unpack() {
  os::assert_no_lock_held();
  if (spilled_ && access_.guard_closed()) mark_aborted();
  if (access_ && place_.on_gpu()) {
    if (spilled_ && !move_to_chunk()) return false;
    if (frame_bytes_ > 0 && launched_ == 0) check_frame_for_gpu();
    if (access_ && !run_kernel(frame_bytes_ > 0 ? Kernel::decompress : Kernel::copy, packed(), memory_)) return false;
  } else if (access_ && frame_bytes_ > 0) {
    if (!compression::decompress({spilled_.get(), frame_bytes_}, memory_)) mark_damaged();
  }
  spilled_.reset();
  chunk_.reset();
  staging_buffer_.reset();
  access_ = {};
  return true;
}

}  // namespace crossdock
