#include "engine/core/messages/payload.h"

#include <cstring>

#include "engine/core/core.h"
#include "engine/os/copy.h"
#include "engine/os/system.h"

namespace crossdock {

Payload::Payload(Core& core, Layout memory, Place place, Gate::Pass pass)
    : core_(&core),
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
  parcel_.reset();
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
  chunk_ = core_->staging.take(way);
  chunk_taken_ = Clock::now();
  waits_locally_ = !chunk_;
  if (chunk_) wire_ = Layout(Pattern::run(os::address_of(chunk_.get()), nbytes_));
  return chunk_ != nullptr;
}

bool Payload::hold_parcel(Courier::Parcel parcel) {
  parcel_ = std::move(parcel);
  waits_locally_ = !parcel_;
  return parcel_ != nullptr;
}

Layout Payload::packed() const {
  return parcel_ ? Layout(Pattern::run(os::address_of(parcel_.get()), nbytes_)) : wire_;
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
                           sms_for_host_copy(core_->settings.cuda_max_sms));
      if (kernel_) launched_ += length;
      return false;
    }
  } catch (const std::exception& error) {
    failure_ = error.what();
  }
  cut_short();
  return true;
}

bool Payload::prepare(Courier* courier, bool due, bool begun) {
  if (!pass_) return true;
  if (pass_.recalled() && !begun && !kernel_) {
    cut_short();
    return true;
  }
  if (courier) return (parcel_ || (due && hold_parcel(courier->take(place_.device)))) && run_kernel(memory_, packed());
  if (place_.on_gpu()) return (chunk_ || (due && take_chunk(Staging::Way::out))) && run_kernel(memory_, wire_);
  if (pass_.recalled() || (due && has_tiny_runs(memory_))) {
    spill(memory_);
    pass_ = {};
  }
  return true;
}

void Payload::dispatch(Courier* courier) {
  if (parcel_) courier->send(std::move(parcel_), nbytes_);
}

bool Payload::receive(Intake& intake) {
  if (pass_.recalled()) cut_short();
  if (Courier* courier = intake.courier(); courier && nbytes_ > 0) {
    if (!hold_parcel(courier->receive(nbytes_, cut_ ? -1 : place_.device))) return false;
    received_ = nbytes_;
  } else if (cut_) {
    received_ += intake.skip(nbytes_ - received_);
  } else if (!place_.on_gpu() || spilled_ || take_chunk(Staging::Way::in)) {
    received_ = intake.fill(wire_, received_);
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
  parcel_.reset();
  pass_ = {};
  return true;
}

}  // namespace crossdock
