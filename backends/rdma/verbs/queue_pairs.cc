// QueuePairs over libibverbs: reliable connected (RC) queue pairs that share one completion queue.

#include <arpa/inet.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <vector>

#include "backends/rdma/verbs/event_channel.h"
#include "engine/wire/codec.h"

namespace crossdock::verbs {
namespace {

// More Sges and more inline bytes would make every entry of a send queue larger.
constexpr int kMaxSges = 8;
constexpr unsigned kMaxInlineBytes = 128;
// The retry count stays below 7, which some devices take to mean "for ever".
constexpr std::uint8_t kRetries = 6;
// The id of every receive request. A send request's id is the index of its queue pair.
constexpr std::uint64_t kReceiveId = -1ULL;

// A NIC waits 4.096 us times two to the power of the result for each try.
std::uint8_t ack_timeout_for(Duration all_tries) {
  const double units = std::chrono::duration<double, std::micro>(all_tries).count() / (kRetries + 1) / 4.096;
  return static_cast<std::uint8_t>(std::lround(std::log2(std::clamp(units, 2.0, 0x1p31))));
}

/// The part of an address that all the queue pairs share. It travels on the wire.
struct PortAddress {
  std::array<std::uint8_t, 16> gid{};
  std::uint32_t first_psn = 0;
  std::uint16_t lid = 0;
  std::uint8_t mtu = 0;
  std::uint8_t max_inbound_reads = 0;
  std::uint32_t needs_global_header = 0;
};

class VerbsQueuePairs final : public QueuePairs {
 public:
  VerbsQueuePairs(std::shared_ptr<Device> device, const QueueOptions& queue_options)
      : device_(std::move(device)),
        receives_(queue_options.receives),
        ack_timeout_(ack_timeout_for(queue_options.retry_timeout > 0s ? queue_options.retry_timeout
                                                                      : device_->options.retry_timeout)),
        channel_(std::static_pointer_cast<EventChannel>(queue_options.channel)),
        on_event_(channel_ ? queue_options.on_event : nullptr) {
    query_port();
    const ibv_device_attr& attributes = device_->attributes;
    limits_.depth = std::min({queue_options.depth, static_cast<unsigned>(attributes.max_qp_wr),
                              static_cast<unsigned>(attributes.max_cqe) / (2 * queue_options.count)});
    limits_.sges = static_cast<unsigned>(std::min({kMaxSges, attributes.max_sge, std::max(attributes.max_sge_rd, 1)}));
    limits_.inline_bytes = queue_options.served ? 0 : kMaxInlineBytes;

    if (!channel_ && !queue_options.served) channel_ = std::make_shared<EventChannel>(device_);
    // When a queue pair fails, every request on it completes, signalled or not, so each needs an entry.
    const auto entries = static_cast<int>(queue_options.count * limits_.depth + receives_);
    completions_.reset(device_->checked(ibv_create_cq(device_->context.get(), entries, on_event_ ? &on_event_ : nullptr,
                                                      channel_ ? channel_->get() : nullptr, 0),
                                        "make a completion queue"));
    while (pairs_.size() < queue_options.count) add_pair();
    for (unsigned count = 0; count < receives_; ++count) post_receive();
  }

  QueueLimits limits() const override { return limits_; }

  std::string address() const override {
    Writer out;
    out.put(ours_).count(pairs_.size());
    for (const auto& pair : pairs_) out.put(pair->qp_num);
    return out.take();
  }

  void connect(std::string_view address) override {
    Reader in(address);
    const auto theirs = in.get<PortAddress>();
    if (failure_) throw Error(*failure_);
    if (in.count(pairs_.size()) != pairs_.size() || theirs.mtu < IBV_MTU_256)
      throw Malformed("an address doesn't fit the queue pairs");
    for (const auto& pair : pairs_) connect_pair(pair.get(), theirs, in.get<std::uint32_t>());
    in.finish();
  }

  void post(unsigned queue, std::span<const WorkRequest> chain, std::span<const Sge> sges,
            std::optional<std::uint32_t> immediate) override {
    entries_.resize(sges.size());
    std::ranges::transform(sges, entries_.begin(), [](const Sge& one) {
      return ibv_sge{one.address, one.length, static_cast<std::uint32_t>(one.key)};
    });
    // An ibv_send_wr is large, so the array is reused, and only the fields in use are written.
    if (requests_.size() < chain.size()) requests_.resize(chain.size());
    ibv_send_wr* request = requests_.data();
    ibv_sge* entry = entries_.data();
    for (const WorkRequest& one : chain) {
      request->wr_id = queue;
      request->next = request + 1;
      request->sg_list = std::exchange(entry, entry + one.sge_count);
      request->num_sge = one.sge_count;
      request->opcode = one.is_read ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
      request->send_flags = one.is_inline ? unsigned{IBV_SEND_INLINE} : 0U;
      request->wr.rdma = {one.address, static_cast<std::uint32_t>(one.key)};
      ++request;
    }
    ibv_send_wr& last = request[-1];
    last.next = nullptr;
    last.send_flags |= IBV_SEND_SIGNALED;
    if (immediate) {
      last.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
      last.imm_data = htonl(*immediate);
    }
    ibv_send_wr* bad_request = nullptr;
    if (const int failure = ibv_post_send(pairs_[queue].get(), requests_.data(), &bad_request))
      device_->fail("post a work request", failure);
  }

  std::size_t poll(std::span<Completion> out) override {
    std::array<ibv_wc, 32> found;
    const int count =
        ibv_poll_cq(completions_.get(), static_cast<int>(std::min(out.size(), found.size())), found.data());
    if (count < 0) device_->fail("poll for completions", EIO);
    std::ranges::transform(
        std::span(found).first(static_cast<std::size_t>(count)), out.begin(), [this](const ibv_wc& one) -> Completion {
          if (one.status != IBV_WC_SUCCESS)
            return {.kind = Completion::Kind::failed, .reason = ibv_wc_status_str(one.status)};
          if (one.wr_id != kReceiveId) return {.queue = static_cast<unsigned>(one.wr_id)};
          post_receive();
          return {.kind = Completion::Kind::received, .nbytes = one.byte_len, .immediate = ntohl(one.imm_data)};
        });
    return static_cast<std::size_t>(count);
  }

  int arm() override {
    if (!on_event_) channel_->dispatch();
    if (const int failure = ibv_req_notify_cq(completions_.get(), 0)) device_->fail("wait for completions", failure);
    return on_event_ ? -1 : channel_->descriptor();
  }

 private:
  void query_port() {
    const ibv_port_attr port = device_->query_port();
    try {
      source_ = device_->source();
      pkey_index_ = device_->pkey_index(port);
    } catch (const Error& error) {
      // The port may come back, so this must count as a failure to connect, and not as one to make queue pairs.
      failure_ = error;
    }
    ours_.gid = source_.gid;
    ours_.first_psn = std::random_device()() & 0xffffff;
    ours_.lid = port.lid;
    ours_.mtu = static_cast<std::uint8_t>(port.active_mtu);
    ours_.max_inbound_reads = static_cast<std::uint8_t>(std::clamp(device_->attributes.max_qp_rd_atom, 1, 16));
    ours_.needs_global_header = port.link_layer == IBV_LINK_LAYER_ETHERNET || (port.flags & IBV_QPF_GRH_REQUIRED) != 0;
    limits_.request_bytes = port.max_msg_sz;
  }

  void add_pair() {
    ibv_qp_init_attr wanted{.send_cq = completions_.get(), .recv_cq = completions_.get(), .qp_type = IBV_QPT_RC};
    ibv_qp* made = nullptr;
    // No query tells how many bytes a device takes inline, so smaller sizes are tried until one works. Broadcom's
    // provider refuses without setting errno.
    for (;; limits_.inline_bytes /= 2) {
      wanted.cap = {limits_.depth, std::max(receives_, 1U), limits_.sges, 1, limits_.inline_bytes};
      errno = 0;
      made = ibv_create_qp(device_->domain.get(), &wanted);
      if (made) break;
      if (limits_.inline_bytes == 0) device_->fail("make a queue pair", errno != 0 ? errno : EINVAL);
    }
    pairs_.emplace_back(made);
    // Some providers succeed with less than was asked for.
    limits_.depth = std::min(limits_.depth, wanted.cap.max_send_wr);
    limits_.sges = std::min(limits_.sges, wanted.cap.max_send_sge);
    limits_.inline_bytes = std::min(limits_.inline_bytes, wanted.cap.max_inline_data);
    ibv_qp_attr state{.qp_state = IBV_QPS_INIT,
                      .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
                      .pkey_index = pkey_index_,
                      .port_num = device_->options.port};
    modify(made, state, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
  }

  void connect_pair(ibv_qp* pair, const PortAddress& theirs, std::uint32_t number) const {
    const VerbsOptions& options = device_->options;
    ibv_qp_attr state{.qp_state = IBV_QPS_RTR,
                      .path_mtu = static_cast<ibv_mtu>(std::min(ours_.mtu, theirs.mtu)),
                      .rq_psn = theirs.first_psn,
                      .sq_psn = ours_.first_psn,
                      .dest_qp_num = number,
                      .ah_attr = {.dlid = theirs.lid, .sl = options.service_level, .port_num = options.port},
                      .max_rd_atomic = static_cast<std::uint8_t>(
                          std::min<int>(theirs.max_inbound_reads, device_->attributes.max_qp_init_rd_atom)),
                      .max_dest_rd_atomic = ours_.max_inbound_reads,
                      .min_rnr_timer = 12,
                      .timeout = ack_timeout_,
                      .retry_cnt = kRetries,
                      .rnr_retry = 7};
    // InfiniBand needs the global header between subnets, and where either port demands it.
    if (ours_.needs_global_header != 0 || theirs.needs_global_header != 0 ||
        !std::ranges::equal(std::span(ours_.gid).first(8), std::span(theirs.gid).first(8))) {
      state.ah_attr.is_global = 1;
      state.ah_attr.grh = {.sgid_index = source_.gid_index, .hop_limit = 255, .traffic_class = source_.traffic_class};
      std::ranges::copy(theirs.gid, state.ah_attr.grh.dgid.raw);
    }
    modify(pair, state,
           IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
               IBV_QP_MIN_RNR_TIMER);
    state.qp_state = IBV_QPS_RTS;
    modify(pair, state, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
  }

  void modify(ibv_qp* pair, ibv_qp_attr& state, int fields) const {
    if (const int failure = ibv_modify_qp(pair, &state, fields | IBV_QP_STATE))
      device_->fail("connect a queue pair", failure);
  }

  void post_receive() const {
    ibv_recv_wr request{.wr_id = kReceiveId};
    ibv_recv_wr* bad_request = nullptr;
    if (const int failure = ibv_post_recv(pairs_.front().get(), &request, &bad_request))
      device_->fail("post a receive", failure);
  }

  std::shared_ptr<Device> device_;
  unsigned receives_;
  std::uint8_t ack_timeout_;
  PortAddress ours_;
  VerbsSource source_;
  std::uint16_t pkey_index_ = 0;
  std::optional<Error> failure_;  ///< Why the port can't connect now.
  QueueLimits limits_;
  std::shared_ptr<EventChannel> channel_;
  std::function<void()> on_event_;  ///< Empty unless the channel is shared.
  Owned<ibv_cq, ibv_destroy_cq> completions_;
  std::vector<Owned<ibv_qp, ibv_destroy_qp>> pairs_;
  std::vector<ibv_send_wr> requests_;
  std::vector<ibv_sge> entries_;
};

}  // namespace

std::unique_ptr<QueuePairs> Device::create_queue_pairs(const QueueOptions& queue_options) {
  return std::make_unique<VerbsQueuePairs>(shared_from_this(), queue_options);
}

}  // namespace crossdock::verbs
