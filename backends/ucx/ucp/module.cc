// libcrossdock_ucx.so, which implements a byte stream on UCX's tagged messages.

#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <optional>
#include <random>

#include "backends/ucx/ucp.h"
#include "backends/ucx/ucp/context.h"
#include "backends/ucx/ucp/lanes.h"
#include "engine/os/clock.h"
#include "engine/wire/codec.h"

namespace crossdock {
namespace {

constexpr std::size_t kSlots = 8;
constexpr std::size_t kSlotBytes = 256 << 10;

/// A bounce buffer for one message, with its UCX request. UCX never sees user memory, since a Stream keeps no pointer.
struct Slot {
  std::unique_ptr<char[]> bytes = std::make_unique_for_overwrite<char[]>(kSlotBytes);
  void* request = nullptr;
  std::size_t length = 0;

  void begin(ucs_status_ptr_t result, std::string_view doing) {
    if (UCS_PTR_IS_ERR(result)) check(UCS_PTR_STATUS(result), doing);
    request = result;
  }

  /// Returns whether the slot's request has ended. Throws if the request has failed.
  bool poll(bool receives) {
    if (!request) return true;
    ucp_tag_recv_info_t received{};
    const ucs_status_t status =
        receives ? ucp_tag_recv_request_test(request, &received) : ucp_request_check_status(request);
    if (status == UCS_INPROGRESS) return false;
    ucp_request_free(std::exchange(request, nullptr));
    check(status, receives ? "receive" : "send");
    length = received.length;
    return true;
  }
};

/// Stands in for a worker's events where its transports have none, as on EFA.
class PollTimer {
 public:
  PollTimer() : fd_(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK)) {
    if (fd_ < 0) throw Error(Fault::failed, "cannot make a timer to poll UCX");
  }
  ~PollTimer() { close(fd_); }
  PollTimer(const PollTimer&) = delete;
  PollTimer& operator=(const PollTimer&) = delete;

  void note_activity() { last_activity_ = Clock::now(); }

  /// Polls without a pause just after any activity, and then less and less often.
  os::Next next() const {
    const Duration idle = Clock::now() - last_activity_;
    if (idle < 100us) return os::Next::again();
    const itimerspec once{.it_value = {0, std::chrono::nanoseconds(poll_interval(idle)).count()}};
    timerfd_settime(fd_, 0, &once, nullptr);
    return {.fd = fd_, .events = EPOLLIN};
  }

 private:
  int fd_;
  Instant last_activity_ = Clock::now();
};

/// Each stream has a UCP worker of its own. The stream thus needs no lock, and destroying it leaves nothing in flight.
class TagStream final : public FabricStream {
 public:
  TagStream(std::shared_ptr<ucp_context> context, bool polls, UcpLaneWatcher watcher)
      : context_(std::move(context)), watcher_(std::move(watcher)) {
    const ucp_worker_params_t params{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                     .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    ucp_worker_h worker = nullptr;
    check(ucp_worker_create(context_.get(), &params, &worker), "make a worker");
    worker_.reset(worker);
    if (polls) {
      timer_.emplace();
    } else {
      check(ucp_worker_get_efd(worker, &event_fd_), "make a worker that can sleep");
    }
    std::random_device random;
    our_tag_ = std::uint64_t{random()} << 32 | random();
  }

  ~TagStream() override {
    for (const Slot& slot : in_) {
      if (slot.request) ucp_request_cancel(worker_.get(), slot.request);
    }
    const ucp_request_param_t force{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    if (endpoint_) release_request(ucp_ep_close_nbx(endpoint_, &force));
    for (const auto* slots : {&in_, &out_}) {
      for (const Slot& slot : *slots) release_request(slot.request);
    }
  }

  std::string address() override {
    ucp_address_t* ours = nullptr;
    std::size_t length = 0;
    check(ucp_worker_get_address(worker_.get(), &ours, &length), "tell its address");
    std::string bytes = Writer().put(our_tag_).raw({reinterpret_cast<const char*>(ours), length}).take();
    ucp_worker_release_address(worker_.get(), ours);
    return bytes;
  }

  void connect(std::string_view peer_address) override {
    Reader in(peer_address);
    their_tag_ = in.get<std::uint64_t>();
    const std::string theirs(in.rest());
    if (theirs.empty()) throw Malformed("its address is missing");
    const ucp_ep_params_t params{.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                               UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER,
                                 .address = reinterpret_cast<const ucp_address_t*>(theirs.data()),
                                 .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                                 .err_handler = {[](void* stream, ucp_ep_h, ucs_status_t status) {
                                                   static_cast<TagStream*>(stream)->failure_ = status;
                                                 },
                                                 this}};
    check(ucp_ep_create(worker_.get(), &params, &endpoint_), "reach the peer");
    if (watcher_) watcher_(lanes_of(endpoint_));
    for (Slot& slot : in_) post_receive(slot);
  }

  std::size_t send(std::span<const iovec> data) override {
    progress();
    std::size_t sent = 0;
    for (std::size_t used = 0; !data.empty() && can_send(); ++sent_) {
      Slot& slot = out_[sent_ % kSlots];
      std::size_t filled = 0;
      while (!data.empty() && filled < kSlotBytes) {
        const std::size_t length = std::min(data[0].iov_len - used, kSlotBytes - filled);
        std::memcpy(slot.bytes.get() + filled, static_cast<const char*>(data[0].iov_base) + used, length);
        filled += length;
        used = used + length == data[0].iov_len ? 0 : used + length;
        if (used == 0) data = data.subspan(1);
      }
      const ucp_request_param_t defaults{};
      slot.begin(ucp_tag_send_nbx(endpoint_, slot.bytes.get(), filled, their_tag_, &defaults), "send");
      sent += filled;
      if (timer_) timer_->note_activity();
    }
    return sent;
  }

  std::size_t receive(std::span<const iovec> buffers) override {
    progress();
    std::size_t received = 0;
    for (const iovec& part : buffers) {
      for (std::size_t done = 0; done < part.iov_len;) {
        if (!can_receive()) return received;
        Slot& slot = in_[received_ % kSlots];
        const std::size_t length = std::min(part.iov_len - done, slot.length - consumed_);
        std::memcpy(static_cast<char*>(part.iov_base) + done, slot.bytes.get() + consumed_, length);
        done += length;
        received += length;
        consumed_ += length;
        if (consumed_ < slot.length) continue;
        consumed_ = 0;
        ++received_;
        post_receive(slot);
      }
    }
    return received;
  }

  os::Next await(bool sending, bool receiving) override {
    if (progress() || (sending && can_send()) || (receiving && can_receive())) return os::Next::again();
    if (timer_) return timer_->next();
    const ucs_status_t status = ucp_worker_arm(worker_.get());
    if (status == UCS_ERR_BUSY) return os::Next::again();
    check(status, "wait");
    return {.fd = event_fd_, .events = EPOLLIN};
  }

 private:
  struct DestroyWorker {
    void operator()(ucp_worker_h worker) const { ucp_worker_destroy(worker); }
  };

  bool can_send() { return out_[sent_ % kSlots].poll(false); }
  bool can_receive() { return in_[received_ % kSlots].poll(true); }

  bool progress() {
    int rounds = 0;
    while (rounds < 16 && ucp_worker_progress(worker_.get()) != 0) ++rounds;
    check(failure_, "reach the peer");
    if (timer_ && rounds > 0) timer_->note_activity();
    return rounds > 0;
  }

  void post_receive(Slot& slot) {
    const ucp_request_param_t no_immediate_completion{.op_attr_mask = UCP_OP_ATTR_FLAG_NO_IMM_CMPL};
    slot.begin(ucp_tag_recv_nbx(worker_.get(), slot.bytes.get(), kSlotBytes, our_tag_, -1ULL, &no_immediate_completion),
               "receive");
  }

  // Waits briefly for the request. One that still hasn't ended is destroyed with the worker.
  void release_request(ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request)) return;
    for (const Instant deadline = Clock::now() + 10ms;
         ucp_request_check_status(request) == UCS_INPROGRESS && Clock::now() < deadline;) {
      ucp_worker_progress(worker_.get());
    }
    ucp_request_free(request);
  }

  // Members are destroyed in reverse order, so the worker is gone before the buffers are freed.
  std::shared_ptr<ucp_context> context_;
  UcpLaneWatcher watcher_;
  std::array<Slot, kSlots> in_;
  std::array<Slot, kSlots> out_;
  std::unique_ptr<ucp_worker, DestroyWorker> worker_;
  ucp_ep_h endpoint_ = nullptr;
  int event_fd_ = -1;
  std::optional<PollTimer> timer_;
  ucs_status_t failure_ = UCS_OK;
  /// The tag is random, because anyone can send to a worker's ports.
  std::uint64_t our_tag_ = 0;
  std::uint64_t their_tag_ = 0;
  std::size_t sent_ = 0;  ///< This and `received_` count messages.
  std::size_t received_ = 0;
  std::size_t consumed_ = 0;  ///< Bytes of the message that is being read.
};

class Context final : public Ucp {
 public:
  explicit Context(const UcpOptions& options) : context_(start_context(options)), polls_(options.polls) {}

  std::unique_ptr<FabricStream> make_stream(UcpLaneWatcher watcher) override {
    return std::make_unique<TagStream>(context_, polls_, std::move(watcher));
  }

 private:
  std::shared_ptr<ucp_context> context_;
  bool polls_;
};

}  // namespace

void crossdock_start_ucp(const UcpOptions& options, std::shared_ptr<Ucp>& ucp) {
  ucp = std::make_shared<Context>(options);
}

}  // namespace crossdock
