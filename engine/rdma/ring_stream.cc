#include "engine/rdma/ring_stream.h"

#include <sys/epoll.h>

#include <array>
#include <cstring>

#include "engine/os/mapping.h"
#include "engine/os/system.h"
#include "engine/wire/codec.h"

namespace crossdock {
namespace {

constexpr std::uint32_t kWritesPerRing = 8;
constexpr unsigned kQueueDepth = 32;

/// The sender copies bytes into its own ring, and writes them to the same place in the receiver's ring. The immediate
/// of each write says how many bytes its sender has consumed, so even an empty write returns credit to the other end.
class RingStream final : public FabricStream {
 public:
  RingStream(Nic& nic, std::uint32_t ring_bytes, std::function<void()> on_failure)
      : ring_bytes_(ring_bytes),
        write_bytes_(ring_bytes / kWritesPerRing),
        on_failure_(std::move(on_failure)),
        out_region_(nic.register_memory({os::address_of(out_.data()), ring_bytes_})),
        in_region_(nic.register_memory({os::address_of(in_.data()), ring_bytes_, true})),
        queue_pair_(nic.create_queue_pairs({.depth = kQueueDepth, .receives = 4 * kQueueDepth})),
        limits_(queue_pair_->limits()) {
    out_.exclude_from_fork();
    in_.exclude_from_fork();
  }

  ~RingStream() override {
    if (!has_received_) on_failure_();
  }

  std::string address() override {
    return Writer().put(os::address_of(in_.data())).put(in_region_->remote_key).raw(queue_pair_->address()).take();
  }

  void connect(std::string_view address) override {
    Reader in(address);
    their_ring_ = in.get<std::uint64_t>();
    their_key_ = in.get<MemoryKey>();
    queue_pair_->connect(in.rest());
  }

  std::size_t send(std::span<const iovec> data) override {
    poll_completions();
    const std::uint32_t first = filled_;
    for (const iovec& part : data) {
      std::size_t done = 0;
      while (done < part.iov_len && can_send()) {
        const std::size_t length =
            std::min<std::size_t>({part.iov_len - done, free_bytes(), write_bytes_ - filled_ % write_bytes_});
        std::memcpy(out_.data() + filled_ % ring_bytes_, static_cast<const char*>(part.iov_base) + done, length);
        done += length;
        filled_ += static_cast<std::uint32_t>(length);
        if (filled_ % write_bytes_ == 0) write();
      }
      if (done < part.iov_len) break;
    }
    if (filled_ != written_) write();
    return filled_ - first;
  }

  std::size_t receive(std::span<const iovec> buffers) override {
    poll_completions();
    const std::uint32_t first = consumed_;
    for (const iovec& part : buffers) {
      for (std::size_t done = 0; done < part.iov_len && consumed_ != arrived_;) {
        const std::size_t length =
            std::min<std::size_t>({part.iov_len - done, arrived_ - consumed_, ring_bytes_ - consumed_ % ring_bytes_});
        std::memcpy(static_cast<char*>(part.iov_base) + done, in_.data() + consumed_ % ring_bytes_, length);
        done += length;
        consumed_ += static_cast<std::uint32_t>(length);
      }
    }
    return_credit();
    return consumed_ - first;
  }

  os::Next await(bool sending, bool receiving) override {
    const auto is_ready = [&] {
      poll_completions();
      return_credit();
      return (sending && can_send()) || (receiving && consumed_ != arrived_);
    };
    if (is_ready()) return os::Next::again();
    const int events = queue_pair_->arm();
    return is_ready() ? os::Next::again() : os::Next{.fd = events, .events = EPOLLIN};
  }

 private:
  std::uint32_t free_bytes() const { return ring_bytes_ - (filled_ - they_consumed_); }
  bool can_send() const { return free_bytes() > 0 && outstanding_ < limits_.depth; }

  void return_credit() {
    if (consumed_ - reported_ >= ring_bytes_ / 4 && outstanding_ < limits_.depth) write();
  }

  void write() {
    const std::uint32_t length = filled_ - written_;
    const std::uint32_t at = written_ % ring_bytes_;
    const Sge bytes{os::address_of(out_.data()) + at, length, out_region_->local_key};
    const WorkRequest request{their_ring_ + at, their_key_, length > 0, false,
                              length > 0 && length <= limits_.inline_bytes};
    queue_pair_->post(0, {&request, 1}, {&bytes, request.sge_count}, consumed_);
    written_ = filled_;
    reported_ = consumed_;
    ++outstanding_;
  }

  void poll_completions() {
    std::array<Completion, 32> completions;
    for (std::size_t count = completions.size(); count == completions.size();) {
      count = queue_pair_->poll(completions);
      for (const Completion& completion : std::span(completions).first(count)) on_completion(completion);
    }
  }

  void on_completion(const Completion& completion) {
    if (completion.kind == Completion::Kind::failed) {
      on_failure_();
      throw Error(Fault::failed, completion.reason);
    }
    if (completion.kind == Completion::Kind::done) {
      --outstanding_;
      return;
    }
    if (completion.nbytes > ring_bytes_ - (arrived_ - consumed_) ||
        completion.immediate - they_consumed_ > written_ - they_consumed_) {
      throw Malformed("the ring's counts are damaged");
    }
    has_received_ = true;
    arrived_ += completion.nbytes;
    they_consumed_ = completion.immediate;
  }

  const std::uint32_t ring_bytes_;
  const std::uint32_t write_bytes_;
  std::function<void()> on_failure_;
  os::Mapping out_{ring_bytes_};
  os::Mapping in_{ring_bytes_};
  std::unique_ptr<MemoryRegion> out_region_;
  std::unique_ptr<MemoryRegion> in_region_;
  std::unique_ptr<QueuePairs> queue_pair_;
  QueueLimits limits_;
  std::uint64_t their_ring_ = 0;
  MemoryKey their_key_ = 0;
  // These count bytes since the stream began, and wrap. The first three are of outgoing bytes: copied into the ring,
  // posted, and consumed by the other end. The next three are of incoming bytes: arrived, consumed, and reported as
  // consumed.
  std::uint32_t filled_ = 0, written_ = 0, they_consumed_ = 0;
  std::uint32_t arrived_ = 0, consumed_ = 0, reported_ = 0;
  unsigned outstanding_ = 0;
  bool has_received_ = false;
};

}  // namespace

std::unique_ptr<FabricStream> make_ring_stream(Nic& nic, std::uint32_t ring_bytes, std::function<void()> on_failure) {
  return std::make_unique<RingStream>(nic, ring_bytes, std::move(on_failure));
}

}  // namespace crossdock
