// A reliable datagram endpoint, with its address vector and completion queue.

#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <sys/socket.h>

#include <cstring>

#include "backends/libfabric/ofi/domain.h"
#include "backends/libfabric/ofi/later_versions.h"
#include "engine/wire/codec.h"

namespace crossdock::libfabric {
namespace {

constexpr std::size_t kMaxTransmits = 512;
// The completion queue has room for every transmit, and for this many receives.
constexpr std::size_t kMaxReceives = 64;

class OpenEndpoint final : public RdmEndpoint {
 public:
  explicit OpenEndpoint(std::shared_ptr<Domain> domain)
      : domain_(std::move(domain)), room_(std::min(domain_->info().tx_attr->size, kMaxTransmits)) {
    open_completion_queue();
    fi_av_attr table{.type = FI_AV_TABLE, .count = 1};
    addresses_ = opened<fid_av>("make an address vector",
                                [&](auto** made) { return fi_av_open(domain_->get(), &table, made, nullptr); });
    endpoint_ = opened<fid_ep>(
        "make an endpoint", [&](auto** made) { return fi_endpoint(domain_->get(), &domain_->info(), made, nullptr); });
    check(fi_ep_bind(endpoint_.get(), &addresses_->fid, 0), "bind an address vector");
    check(fi_ep_bind(endpoint_.get(), &queue_->fid, FI_TRANSMIT | FI_RECV), "bind a completion queue");
    forbid_cuda_calls();
    check(fi_enable(endpoint_.get()), "enable an endpoint");

    std::array<char, 256> name{};
    std::size_t length = name.size();
    check(fi_getname(&endpoint_->fid, name.data(), &length), "tell an endpoint's address");
    address_.assign(name.data(), length);
  }

  std::string address() const override { return address_; }

  // The provider takes no length with an address, but reads as many bytes as the address's format has.
  void connect(std::string_view address) override {
    const std::uint32_t format = domain_->info().addr_format;
    const bool is_socket = format == FI_SOCKADDR || format == FI_SOCKADDR_IN || format == FI_SOCKADDR_IN6;
    const std::size_t family_bytes = is_socket ? sizeof(sa_family_t) : 0;
    if (address.size() != address_.size() || !address.starts_with(address_.substr(0, family_bytes))) {
      throw Malformed("its address is not of this provider");
    }
    alignas(std::max_align_t) std::array<char, 256> aligned{};
    address.copy(aligned.data(), address.size());
    const int inserted = fi_av_insert(addresses_.get(), aligned.data(), 1, &peer_, 0, nullptr);
    check(inserted == 0 ? -FI_EADDRNOTAVAIL : inserted, "take the peer's address");
  }

  std::unique_ptr<Registration> bind_memory(const MemoryRequest& request) override {
    return domain_->register_memory(request, endpoint_.get());
  }

  bool post(const Rma& rma, Request& request) override {
    if (room_ == 0) return false;
    std::array<void*, kMaxSges> descriptors = rma.descriptors;
    fi_rma_iov remote{rma.address, 0, rma.key};
    for (std::size_t index = 0; index < rma.count; ++index) remote.len += rma.local[index].iov_len;
    const fi_msg_rma message{rma.local.data(), descriptors.data(), rma.count, peer_, &remote, 1, &request, 0};
    return transmitted(rma.is_read ? fi_readmsg(endpoint_.get(), &message, FI_COMPLETION)
                                   : fi_writemsg(endpoint_.get(), &message, FI_COMPLETION | FI_DELIVERY_COMPLETE));
  }

  bool send(iovec bytes, void* descriptor, Request& request) override {
    const fi_msg message{&bytes, &descriptor, 1, peer_, &request, 0};
    return room_ > 0 && transmitted(fi_sendmsg(endpoint_.get(), &message, FI_COMPLETION | FI_TRANSMIT_COMPLETE));
  }

  bool receive(iovec buffer, void* descriptor, Request& request) override {
    request.is_receive = true;
    const fi_msg message{&buffer, &descriptor, 1, FI_ADDR_UNSPEC, &request, 0};
    return accepted(fi_recvmsg(endpoint_.get(), &message, FI_COMPLETION));
  }

  bool progress() override {
    std::array<fi_cq_msg_entry, 64> entries;
    for (bool any = false;; any = true) {
      const ssize_t count = fi_cq_read(queue_.get(), entries.data(), entries.size());
      if (count == -FI_EAGAIN) return any;
      if (count == -FI_EAVAIL) {
        take_error();
        continue;
      }
      check(count, "read a completion queue");
      for (const fi_cq_msg_entry& entry : std::span(entries).first(static_cast<std::size_t>(count))) complete(entry);
      if (count < std::ssize(entries)) return true;
    }
  }

  int wait_fd() const override { return wait_fd_; }

  bool may_sleep() override {
    if (wait_set_ && fi_wait(wait_set_.get(), 0) != -FI_ETIMEDOUT) return false;
    fid* queue = &queue_->fid;
    return accepted(fi_trywait(domain_->fabric(), &queue, 1));
  }

  void close() override { check(fi_close(&endpoint_.release()->fid), "close an endpoint"); }

 private:
  void open_completion_queue() {
    fi_cq_attr attributes{.size = room_ + kMaxReceives, .format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_FD};
    // In 1.17, fi_trywait on `net` leaves the descriptor readable for ever. Only waiting on a wait set resets it.
    if (fi_version() < FI_VERSION(1, 18) && std::string_view(domain_->info().fabric_attr->prov_name) == "net") {
      fi_wait_attr set{.wait_obj = FI_WAIT_FD};
      wait_set_ =
          opened<fid_wait>("make a wait set", [&](auto** made) { return fi_wait_open(domain_->fabric(), &set, made); });
      attributes.wait_obj = FI_WAIT_SET;
      attributes.wait_set = wait_set_.get();
    }
    fid_cq* queue = nullptr;
    int status = fi_cq_open(domain_->get(), &attributes, &queue, nullptr);
    if (status == -FI_ENOSYS) {  // Older versions of `efa` have nothing to sleep on.
      attributes.wait_obj = FI_WAIT_NONE;
      status = fi_cq_open(domain_->get(), &attributes, &queue, nullptr);
    }
    check(status, "make a completion queue");
    queue_.reset(queue);
    if (attributes.wait_obj != FI_WAIT_NONE && fi_control(&queue->fid, FI_GETWAIT, &wait_fd_) != 0) wait_fd_ = -1;
  }

  // A provider's own copies through CUDA could wait for a kernel that in turn waits for this transfer. The provider
  // refuses the option if it has no CUDA or no GPUDirect, and then it registers no GPU memory by dma-buf either.
  void forbid_cuda_calls() {
    const bool permitted = false;
    if (!(domain_->info().caps & FI_HMEM) || api_version() < FI_VERSION(1, 18)) return;
    fi_setopt(&endpoint_->fid, FI_OPT_ENDPOINT, kOptCudaApiPermitted, &permitted, sizeof permitted);
  }

  static bool accepted(ssize_t status) {
    if (status != -FI_EAGAIN) check(status, "reach the peer");
    return status != -FI_EAGAIN;
  }

  bool transmitted(ssize_t status) {
    if (!accepted(status)) return false;
    --room_;
    return true;
  }

  void complete(const fi_cq_msg_entry& entry) {
    // A stranger's write with remote data makes a completion that belongs to no request.
    if (!entry.op_context || (entry.flags & FI_REMOTE_WRITE)) return;
    Request& request = *static_cast<Request*>(entry.op_context);
    request.done = true;
    request.received_bytes = entry.len;
    if (!request.is_receive) ++room_;
  }

  /// Throws the error, unless it is only a stranger's message that was too long. That counts as an empty one.
  void take_error() {
    Extended<fi_cq_err_entry> error;
    check(fi_cq_readerr(queue_.get(), &error.known, 0), "read a failed completion");
    if (auto* request = static_cast<Request*>(error.known.op_context);
        error.known.err == FI_ETRUNC && request && request->is_receive) {
      return complete({.op_context = request});
    }
    std::array<char, 256> buffer{};
    const char* detail =
        fi_cq_strerror(queue_.get(), error.known.prov_errno, error.known.err_data, buffer.data(), buffer.size() - 1);
    throw Error{Fault::failed, fmt::format("{} (the provider says: {})", fi_strerror(error.known.err),
                                           printable(detail ? detail : "nothing"))};
  }

  // Members are destroyed in reverse order, and libfabric closes no object that another is bound to.
  std::shared_ptr<Domain> domain_;
  Owned<fid_wait> wait_set_;
  Owned<fid_cq> queue_;
  Owned<fid_av> addresses_;
  Owned<fid_ep> endpoint_;
  std::string address_;
  fi_addr_t peer_ = FI_ADDR_NOTAVAIL;
  int wait_fd_ = -1;
  std::size_t room_;  ///< How many more transmits may be outstanding.
};

}  // namespace

std::unique_ptr<RdmEndpoint> open_endpoint_in(std::shared_ptr<Domain> domain) {
  return std::make_unique<OpenEndpoint>(std::move(domain));
}

}  // namespace crossdock::libfabric
