#include "engine/stream/payload.h"

#include <cstring>

#include "engine/os/copy.h"
#include "engine/os/system.h"

namespace crossdock {

Payload::Payload(const BackendContext& context, Layout memory, Place place, AccessGuard::Ref pass)
    : context_(&context),
      memory_(std::move(memory)),
      place_(place),
      nbytes_(memory_.nbytes()),
      cut_(!pass),
      pass_(std::move(pass)) {
  if (!cut_ && !place_.on_gpu()) wire_ = memory_;
}

void Payload::cut_short() {
  kernel_.reset();
  chunk_.reset();
  staging_buffer_.reset();
  pass_ = {};
  wire_ = {};
  cut_ = true;
  waits_locally_ = false;
}

void Payload::spill(const Layout& from) {
  spilled_ = std::make_unique_for_overwrite<char[]>(nbytes_);
  Layout copy(Pattern::run(os::address_of(spilled_.get()), nbytes_));
  os::copy(from, copy);
  wire_ = std::move(copy);
}

void Payload::give_chunk_back() {
  if (!chunk_) return;
  spill(wire_);
  chunk_.reset();
}

bool Payload::take_chunk(Staging::Way way) {
  if (chunk_) return true;
  chunk_ = context_->staging.take(way);
  chunk_taken_ = Clock::now();
  waits_locally_ = !chunk_;
  if (chunk_) wire_ = Layout(Pattern::run(os::address_of(chunk_.get()), nbytes_));
  return chunk_ != nullptr;
}

bool Payload::hold_buffer(GpuSideChannel::StagingBuffer buffer) {
  staging_buffer_ = std::move(buffer);
  waits_locally_ = !staging_buffer_;
  return staging_buffer_ != nullptr;
}

Layout Payload::packed() const {
  return staging_buffer_ ? Layout(Pattern::run(os::address_of(staging_buffer_.get()), nbytes_)) : wire_;
}

// Usually one kernel does it; a very scattered payload takes several in turn. Returns whether the GPU is done with it.
bool Payload::run_kernel(const Layout& from, const Layout& to) {
  waits_locally_ = true;
  try {
    if (kernel_ && !kernel_->done()) return false;
    kernel_.reset();
    if (launched_ == nbytes_) {
      waits_locally_ = false;
      pass_ = {};
      return true;
    }
    if (!pass_.recalled()) {
      const std::uint64_t length = fit_one_copy(memory_, launched_, nbytes_);
      kernel_ = gpu().copy(place_.device, from.slice(launched_, length), to.slice(launched_, length),
                           sms_for_host_copy(context_->settings.cuda_max_sms));
      if (kernel_) launched_ += length;
      return false;
    }
  } catch (const std::exception& error) {
    failure_ = error.what();
  }
  cut_short();
  return true;
}

bool Payload::prepare(GpuSideChannel* side_channel, bool due, bool begun) {
  if (!pass_) return true;
  if (pass_.recalled() && !begun && !kernel_) {
    cut_short();
    return true;
  }
  if (side_channel)
    return (staging_buffer_ || (due && hold_buffer(side_channel->take(place_.device)))) &&
           run_kernel(memory_, packed());
  if (place_.on_gpu()) return (chunk_ || (due && take_chunk(Staging::Way::out))) && run_kernel(memory_, wire_);
  if (pass_.recalled() || (due && has_tiny_runs(memory_))) {
    spill(memory_);
    pass_ = {};
  }
  return true;
}

void Payload::dispatch(GpuSideChannel* side_channel) {
  if (staging_buffer_) side_channel->send(std::move(staging_buffer_), nbytes_);
}

bool Payload::receive(ReadBuffer& input) {
  if (pass_.recalled()) cut_short();
  if (GpuSideChannel* side_channel = input.side_channel(); side_channel && nbytes_ > 0) {
    if (!hold_buffer(side_channel->receive(nbytes_, cut_ ? -1 : place_.device))) return false;
    received_ = nbytes_;
  } else if (cut_) {
    received_ += input.skip(nbytes_ - received_);
  } else if (!place_.on_gpu() || spilled_ || take_chunk(Staging::Way::in)) {
    received_ = input.fill(wire_, received_);
  }
  return received_ == nbytes_;
}

bool Payload::land() {
  if (spilled_ && pass_.recalled()) cut_short();
  if (spilled_ && pass_) {
    if (!take_chunk(Staging::Way::in)) return false;
    std::memcpy(chunk_.get(), spilled_.get(), nbytes_);
    spilled_.reset();
  }
  if (pass_ && place_.on_gpu() && !run_kernel(packed(), memory_)) return false;
  chunk_.reset();
  staging_buffer_.reset();
  pass_ = {};
  return true;
}

}  // namespace crossdock
