#include "engine/device/cuda/events.h"

#include <algorithm>
#include <stdexcept>

#include "engine/device/cuda/driver.h"

namespace crossdock::cuda {
namespace {

constexpr std::size_t kStreamsToTry = 4;
constexpr std::size_t kMaxWaitingStreams = 1024;

class EventWork final : public GpuWork {
 public:
  EventWork(CUcontext context, std::shared_ptr<void> event) : context_(context), event_(std::move(event)) {}

  bool done() override {
    const Scope scope(context_);
    return is_done(driver().cuEventQuery(static_cast<CUevent>(event_.get())));
  }

 private:
  CUcontext context_;
  std::shared_ptr<void> event_;
};

}  // namespace

std::unique_ptr<GpuWork> Events::record(CUstream stream) const {
  CUevent event = nullptr;
  check(driver().cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "make an event");
  std::shared_ptr<void> owned(event, [context = context_](CUevent finished) {
    const Scope inner(context);
    driver().cuEventDestroy(finished);
  });
  check(driver().cuEventRecord(event, stream), "record an event");
  return std::make_unique<EventWork>(context_, std::move(owned));
}

std::unique_ptr<GpuWork> Events::mark(CUstream stream) const {
  const Scope scope(context_);
  // Asked first, since a query would spoil the capture.
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult asked = driver().cuStreamIsCapturing(stream, &capture);
  if (asked == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || capture != CU_STREAM_CAPTURE_STATUS_NONE) {
    throw std::invalid_argument("the stream is capturing a CUDA graph, which a transfer can't join; pass after=False");
  }
  check(asked, "use the stream");
  return is_done(driver().cuStreamQuery(stream)) ? nullptr : record(stream);
}

// CUDA has no call that copies an event. Only a stream's wait keeps hold of one record.
std::unique_ptr<GpuWork> Events::snapshot(CUevent event) {
  const Scope scope(context_);
  if (is_done(driver().cuEventQuery(event))) return nullptr;
  const std::scoped_lock lock(mutex_);
  CUstream stream = waiting_stream();
  check(driver().cuStreamWaitEvent(stream, event, 0), "wait for an event");
  return record(stream);
}

// An idle one, so that an early event doesn't queue behind a late one. Those used longest ago are the likeliest.
CUstream Events::waiting_stream() {
  const auto rotate = [this] {
    waiting_.push_back(waiting_.front());
    waiting_.pop_front();
    return waiting_.back();
  };
  for (std::size_t tries = std::min(kStreamsToTry, waiting_.size()); tries > 0; --tries) {
    if (CUstream stream = rotate(); is_done(driver().cuStreamQuery(stream))) return stream;
  }
  if (waiting_.size() >= kMaxWaitingStreams) return rotate();
  CUstream stream = nullptr;
  check(driver().cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0), "make a stream");
  return waiting_.emplace_back(stream);
}

}  // namespace crossdock::cuda
