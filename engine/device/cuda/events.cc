#include "engine/device/cuda/events.h"

#include <algorithm>
#include <stdexcept>

#include "engine/device/cuda/driver.h"

namespace crossdock::cuda {
namespace {

constexpr std::size_t kStreamsToTry = 4;
constexpr std::size_t kMaxSpareStreams = 1024;

class EventWork final : public GpuWork {
 public:
  EventWork(CUcontext context, std::shared_ptr<void> event) : context_(context), event_(std::move(event)) {}

  bool done() override {
    const ContextScope scope(context_);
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
    const ContextScope inner(context);
    driver().cuEventDestroy(finished);
  });
  check(driver().cuEventRecord(event, stream), "record an event");
  return std::make_unique<EventWork>(context_, std::move(owned));
}

std::unique_ptr<GpuWork> Events::mark(CUstream stream) const {
  const ContextScope scope(context_);
  // Check for a capture first, because querying a capturing stream would invalidate the capture.
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult asked = driver().cuStreamIsCapturing(stream, &capture);
  if (asked == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || capture != CU_STREAM_CAPTURE_STATUS_NONE) {
    throw std::invalid_argument("the stream is capturing a CUDA graph, which a transfer can't join; pass after=False");
  }
  check(asked, "use the stream");
  return is_done(driver().cuStreamQuery(stream)) ? nullptr : record(stream);
}

// CUDA has no call that copies an event. Instead, a spare stream waits for the event's latest record, and a new event
// is recorded on that stream.
std::unique_ptr<GpuWork> Events::snapshot(CUevent event) {
  const ContextScope scope(context_);
  if (is_done(driver().cuEventQuery(event))) return nullptr;
  const BorrowedStream stream = borrow_idle_stream();
  check(driver().cuStreamWaitEvent(stream.get(), event, 0), "wait for an event");
  return record(stream.get());
}

// An idle stream is best, because on a busy stream an early event would queue behind a late one.
Events::BorrowedStream Events::borrow_idle_stream() {
  for (std::size_t tries = std::min<std::size_t>(kStreamsToTry, stream_count_); tries > 0; --tries) {
    BorrowedStream stream = borrow_oldest_stream();
    if (stream && is_done(driver().cuStreamQuery(stream.get()))) return stream;
  }
  if (stream_count_ >= kMaxSpareStreams) {
    if (BorrowedStream stream = borrow_oldest_stream()) return stream;
  }
  CUstream stream = nullptr;
  check(driver().cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0), "make a stream");
  ++stream_count_;
  return {stream, {this}};
}

Events::BorrowedStream Events::borrow_oldest_stream() {
  const std::scoped_lock lock(mutex_);
  if (spare_streams_.empty()) return {nullptr, {this}};
  CUstream stream = spare_streams_.front();
  spare_streams_.pop_front();
  return {stream, {this}};
}

void Events::ReturnStream::operator()(CUstream stream) const {
  const std::scoped_lock lock(events->mutex_);
  events->spare_streams_.push_back(stream);
}

}  // namespace crossdock::cuda
