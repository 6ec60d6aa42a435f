// libcrossdock_ucx.so: a stream of tagged messages.

#include <sys/epoll.h>
#include <ucp/api/ucp.h>

#include <array>
#include <cstring>
#include <random>

#include "backends/ucx/ucp.h"
#include "backends/ucx/ucp/context.h"
#include "engine/os/clock.h"
#include "engine/wire/codec.h"

namespace crossdock {
namespace {

constexpr std::size_t kSlots = 8;
constexpr std::size_t kSlotBytes = 256 << 10;

/// A buffer that UCX may be using, since the engine lends it none of the user's.
struct Slot {
  std::unique_ptr<char[]> bytes = std::make_unique_for_overwrite<char[]>(kSlotBytes);
  void* request = nullptr;
  std::size_t length = 0;

  void begin(ucs_status_ptr_t result, std::string_view doing) {
    if (UCS_PTR_IS_ERR(result)) check(UCS_PTR_STATUS(result), doing);
    request = result;
  }

  /// Whether its request has ended.
  bool settle(bool receives) {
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

/// It has a worker of its own, so that it needs no lock, and so that destroying it leaves nothing in flight.
class TagStream final : public FabricStream {
 public:
  explicit TagStream(std::shared_ptr<ucp_context> context) : context_(std::move(context)) {
    const ucp_worker_params_t wanted{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                     .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    ucp_worker_h worker = nullptr;
    check(ucp_worker_create(context_.get(), &wanted, &worker), "make a worker");
    worker_.reset(worker);
    check(ucp_worker_get_efd(worker, &events_), "make a worker that can sleep");
    std::random_device random;
    our_tag_ = std::uint64_t{random()} << 32 | random();
  }

  ~TagStream() override {
    for (const Slot& slot : in_) {
      if (slot.request) ucp_request_cancel(worker_.get(), slot.request);
    }
    const ucp_request_param_t at_once{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    if (endpoint_) finish(ucp_ep_close_nbx(endpoint_, &at_once));
    for (const auto* slots : {&in_, &out_}) {
      for (const Slot& slot : *slots) finish(slot.request);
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
    const ucp_ep_params_t wanted{.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                               UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER,
                                 .address = reinterpret_cast<const ucp_address_t*>(theirs.data()),
                                 .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                                 .err_handler = {[](void* stream, ucp_ep_h, ucs_status_t status) {
                                                   static_cast<TagStream*>(stream)->failure_ = status;
                                                 },
                                                 this}};
    check(ucp_ep_create(worker_.get(), &wanted, &endpoint_), "reach the peer");
    for (Slot& slot : in_) expect(slot);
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
      const ucp_request_param_t plain{};
      slot.begin(ucp_tag_send_nbx(endpoint_, slot.bytes.get(), filled, their_tag_, &plain), "send");
      sent += filled;
    }
    return sent;
  }

  std::size_t receive(std::span<const iovec> room) override {
    progress();
    std::size_t received = 0;
    for (const iovec& part : room) {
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
        expect(slot);
      }
    }
    return received;
  }

  os::Next await(bool sending, bool receiving) override {
    if (progress() || (sending && can_send()) || (receiving && can_receive())) return os::Next::again();
    const ucs_status_t status = ucp_worker_arm(worker_.get());
    if (status == UCS_ERR_BUSY) return os::Next::again();
    check(status, "wait");
    return {.fd = events_, .events = EPOLLIN};
  }

 private:
  struct DestroyWorker {
    void operator()(ucp_worker_h worker) const { ucp_worker_destroy(worker); }
  };

  bool can_send() { return out_[sent_ % kSlots].settle(false); }
  bool can_receive() { return in_[received_ % kSlots].settle(true); }

  bool progress() {
    int rounds = 0;
    while (rounds < 16 && ucp_worker_progress(worker_.get()) != 0) ++rounds;
    check(failure_, "reach the peer");
    return rounds > 0;
  }

  void expect(Slot& slot) {
    const ucp_request_param_t later{.op_attr_mask = UCP_OP_ATTR_FLAG_NO_IMM_CMPL};
    slot.begin(ucp_tag_recv_nbx(worker_.get(), slot.bytes.get(), kSlotBytes, our_tag_, -1ULL, &later), "receive");
  }

  // Whatever doesn't end at once goes with the worker.
  void finish(ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request)) return;
    for (const Instant deadline = Clock::now() + 10ms;
         ucp_request_check_status(request) == UCS_INPROGRESS && Clock::now() < deadline;) {
      ucp_worker_progress(worker_.get());
    }
    ucp_request_free(request);
  }

  // Destroyed in reverse: the worker goes before the buffers.
  std::shared_ptr<ucp_context> context_;
  std::array<Slot, kSlots> in_;
  std::array<Slot, kSlots> out_;
  std::unique_ptr<ucp_worker, DestroyWorker> worker_;
  ucp_ep_h endpoint_ = nullptr;
  int events_ = -1;
  ucs_status_t failure_ = UCS_OK;
  /// Random, since anyone can reach a worker's own ports.
  std::uint64_t our_tag_ = 0;
  std::uint64_t their_tag_ = 0;
  std::size_t sent_ = 0;
  std::size_t received_ = 0;
  std::size_t consumed_ = 0;  ///< Of the slot that is being read.
};

class Context final : public Ucp {
 public:
  explicit Context(const UcpTcpScope& scope) : context_(start_context(scope)) {}

  std::unique_ptr<FabricStream> make_stream() override { return std::make_unique<TagStream>(context_); }

 private:
  std::shared_ptr<ucp_context> context_;
};

}  // namespace

void crossdock_start_ucp(const UcpTcpScope& scope, std::shared_ptr<Ucp>& ucp) {
  ucp = std::make_shared<Context>(scope);
}

}  // namespace crossdock
