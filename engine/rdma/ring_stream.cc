#include "engine/rdma/ring_stream.h"

#include <sys/epoll.h>

#include <array>
#include <cstring>

#include "engine/os/mapping.h"
#include "engine/os/system.h"
#include "engine/wire/codec.h"

namespace crossdock {
namespace {

constexpr std::uint32_t kRingBytes = 512 << 10;
constexpr std::uint32_t kWriteBytes = 64 << 10;
constexpr unsigned kQueueDepth = 32;

/// Counts of bytes wrap. Each write's tag says how many its sender has consumed, so an empty write gives room back.
class RingStream final : public FabricStream {
 public:
  RingStream(Nic& nic, std::function<void()> failed)
      : failed_(std::move(failed)),
        out_key_(nic.pin({os::address_of(out_.data()), kRingBytes})),
        in_key_(nic.pin({os::address_of(in_.data()), kRingBytes, true})),
        wire_(nic.open({.depth = kQueueDepth, .arrivals = 4 * kQueueDepth})),
        limits_(wire_->limits()) {
    out_.hide_from_children();
    in_.hide_from_children();
  }

  ~RingStream() override {
    if (!heard_) failed_();
  }

  std::string address() override {
    return Writer().put(os::address_of(in_.data())).put(in_key_->remote).raw(wire_->card()).take();
  }

  void connect(std::string_view address) override {
    Reader in(address);
    their_ring_ = in.get<std::uint64_t>();
    their_key_ = in.get<std::uint32_t>();
    wire_->join(in.rest());
  }

  std::size_t send(std::span<const iovec> data) override {
    collect();
    const std::uint32_t first = filled_;
    for (const iovec& part : data) {
      std::size_t done = 0;
      while (done < part.iov_len && has_room()) {
        const std::size_t length =
            std::min<std::size_t>({part.iov_len - done, room(), kWriteBytes - filled_ % kWriteBytes});
        std::memcpy(out_.data() + filled_ % kRingBytes, static_cast<const char*>(part.iov_base) + done, length);
        done += length;
        filled_ += static_cast<std::uint32_t>(length);
        if (filled_ % kWriteBytes == 0) write();
      }
      if (done < part.iov_len) break;
    }
    if (filled_ != written_) write();
    return filled_ - first;
  }

  std::size_t receive(std::span<const iovec> room) override {
    collect();
    const std::uint32_t first = consumed_;
    for (const iovec& part : room) {
      for (std::size_t done = 0; done < part.iov_len && consumed_ != arrived_;) {
        const std::size_t length =
            std::min<std::size_t>({part.iov_len - done, arrived_ - consumed_, kRingBytes - consumed_ % kRingBytes});
        std::memcpy(static_cast<char*>(part.iov_base) + done, in_.data() + consumed_ % kRingBytes, length);
        done += length;
        consumed_ += static_cast<std::uint32_t>(length);
      }
    }
    give_room_back();
    return consumed_ - first;
  }

  os::Next await(bool sending, bool receiving) override {
    const auto can_go_on = [&] {
      collect();
      give_room_back();
      return (sending && has_room()) || (receiving && consumed_ != arrived_);
    };
    if (can_go_on()) return os::Next::again();
    const int events = wire_->arm();
    return can_go_on() ? os::Next::again() : os::Next{.fd = events, .events = EPOLLIN};
  }

 private:
  std::uint32_t room() const { return kRingBytes - (filled_ - they_consumed_); }
  bool has_room() const { return room() > 0 && outstanding_ < limits_.depth; }

  void give_room_back() {
    if (consumed_ - told_ >= kRingBytes / 4 && outstanding_ < limits_.depth) write();
  }

  void write() {
    const std::uint32_t length = filled_ - written_;
    const std::uint32_t at = written_ % kRingBytes;
    const Sge bytes{os::address_of(out_.data()) + at, length, out_key_->local};
    const WorkRequest work{their_ring_ + at, their_key_, length > 0, false,
                           length > 0 && length <= limits_.inline_bytes};
    wire_->post(0, {&work, 1}, {&bytes, work.segments}, consumed_);
    written_ = filled_;
    told_ = consumed_;
    ++outstanding_;
  }

  void collect() {
    std::array<Completion, 32> completions;
    for (std::size_t count = completions.size(); count == completions.size();) {
      count = wire_->poll(completions);
      for (const Completion& completion : std::span(completions).first(count)) note(completion);
    }
  }

  void note(const Completion& completion) {
    if (completion.kind == Completion::Kind::failed) {
      failed_();
      throw Error(Fault::failed, completion.why);
    }
    if (completion.kind == Completion::Kind::done) {
      --outstanding_;
      return;
    }
    if (completion.nbytes > kRingBytes - (arrived_ - consumed_) ||
        completion.tag - they_consumed_ > written_ - they_consumed_) {
      throw Malformed("the ring's counts are damaged");
    }
    heard_ = true;
    arrived_ += completion.nbytes;
    they_consumed_ = completion.tag;
  }

  std::function<void()> failed_;
  os::Mapping out_{kRingBytes};
  os::Mapping in_{kRingBytes};
  std::unique_ptr<MemoryRegion> out_key_;
  std::unique_ptr<MemoryRegion> in_key_;
  std::unique_ptr<QueuePairs> wire_;
  QueueLimits limits_;
  std::uint64_t their_ring_ = 0;
  std::uint32_t their_key_ = 0;
  std::uint32_t filled_ = 0, written_ = 0, they_consumed_ = 0;
  std::uint32_t arrived_ = 0, consumed_ = 0, told_ = 0;
  unsigned outstanding_ = 0;
  bool heard_ = false;
};

}  // namespace

std::unique_ptr<FabricStream> make_ring_stream(Nic& nic, std::function<void()> failed) {
  return std::make_unique<RingStream>(nic, std::move(failed));
}

}  // namespace crossdock
