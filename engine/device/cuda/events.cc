#include "engine/device/cuda/events.h"

#include <stdexcept>

#include "engine/device/cuda/driver.h"

namespace crossdock::cuda {
namespace {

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

// An idle one if possible, so that an early event doesn't queue behind a late one. Further events share the last.
CUstream Events::waiting_stream() {
  for (CUstream& stream : waiting_) {
    if (!stream) check(driver().cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0), "make a stream");
    if (is_done(driver().cuStreamQuery(stream))) return stream;
  }
  return waiting_.back();
}

}  // namespace crossdock::cuda
