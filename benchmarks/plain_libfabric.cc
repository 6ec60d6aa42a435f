// A bare loop of 1 MiB writes on libfabric's provider `tcp`, between two processes that both poll without a pause.
// A write completes once its bytes are visible, as one of crossdock's does. It prints bytes per second.
//
//   plain_libfabric WRITES IN_FLIGHT

#include <netinet/in.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

namespace {

constexpr std::size_t kBytes = 1 << 20;
constexpr std::uint64_t kKey = 1;

void check(long status, const char* call) {
  if (status >= 0) return;
  std::fprintf(stderr, "%s: %s\n", call, fi_strerror(static_cast<int>(-status)));
  _exit(1);
}

/// One endpoint on the loopback. The process never closes it.
struct Side {
  Side() {
    fi_info* hints = fi_allocinfo();
    hints->caps = FI_RMA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->fabric_attr->prov_name = strdup(fi_version() < FI_VERSION(1, 18) ? "net" : "tcp");
    fi_info* info = nullptr;
    check(fi_getinfo(FI_VERSION(1, 17), "127.0.0.1", nullptr, FI_SOURCE, hints, &info), "fi_getinfo");
    fid_fabric* fabric = nullptr;
    check(fi_fabric(info->fabric_attr, &fabric, nullptr), "fi_fabric");
    check(fi_domain(fabric, info, &domain, nullptr), "fi_domain");
    fi_cq_attr completions{.format = FI_CQ_FORMAT_CONTEXT};
    check(fi_cq_open(domain, &completions, &queue, nullptr), "fi_cq_open");
    fi_av_attr table{.type = FI_AV_TABLE};
    check(fi_av_open(domain, &table, &addresses, nullptr), "fi_av_open");
    check(fi_endpoint(domain, info, &endpoint, nullptr), "fi_endpoint");
    check(fi_ep_bind(endpoint, &addresses->fid, 0), "fi_ep_bind");
    check(fi_ep_bind(endpoint, &queue->fid, FI_TRANSMIT | FI_RECV), "fi_ep_bind");
    check(fi_enable(endpoint), "fi_enable");
  }

  long poll() const {
    std::array<fi_cq_entry, 16> entries{};
    const ssize_t count = fi_cq_read(queue, entries.data(), entries.size());
    if (count != -FI_EAGAIN) check(count, "fi_cq_read");
    return count < 0 ? 0 : count;
  }

  fid_domain* domain = nullptr;
  fid_cq* queue = nullptr;
  fid_av* addresses = nullptr;
  fid_ep* endpoint = nullptr;
};

[[noreturn]] void serve(void* target, int address_pipe) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const Side side;
  fid_mr* region = nullptr;
  check(fi_mr_reg(side.domain, target, kBytes, FI_REMOTE_WRITE, 0, kKey, 0, &region, nullptr), "fi_mr_reg");
  sockaddr_in address{};
  std::size_t length = sizeof address;
  check(fi_getname(&side.endpoint->fid, &address, &length), "fi_getname");
  if (write(address_pipe, &address, sizeof address) != sizeof address) _exit(1);
  for (;;) side.poll();
}

void write_repeatedly(const Side& side, const fi_msg_rma& message, long writes, long in_flight) {
  for (long posted = 0, done = 0; done < writes; done += side.poll()) {
    if (posted == writes || posted - done == in_flight) continue;
    const ssize_t status = fi_writemsg(side.endpoint, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE);
    if (status != -FI_EAGAIN) check(status, "fi_writemsg");
    if (status == 0) ++posted;
  }
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) return 2;
  const long writes = std::strtol(arguments[1], nullptr, 10);
  const long in_flight = std::strtol(arguments[2], nullptr, 10);
  void* target = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  std::array<int, 2> ends{};
  if (target == MAP_FAILED || pipe(ends.data()) != 0) return 1;
  if (fork() == 0) serve(target, ends[1]);
  close(ends[1]);

  const Side side;
  sockaddr_in address{};
  fi_addr_t peer = 0;
  if (read(ends[0], &address, sizeof address) != sizeof address) return 1;
  check(fi_av_insert(side.addresses, &address, 1, &peer, 0, nullptr), "fi_av_insert");
  std::vector<char> source(kBytes, 1);
  const iovec local{source.data(), kBytes};
  const fi_rma_iov remote{0, kBytes, kKey};
  const fi_msg_rma message{&local, nullptr, 1, peer, &remote, 1, nullptr, 0};
  write_repeatedly(side, message, writes / 10, in_flight);

  source.assign(kBytes, 2);
  const auto start = std::chrono::steady_clock::now();
  write_repeatedly(side, message, writes, in_flight);
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  if (std::memcmp(source.data(), target, kBytes) != 0) return 1;
  std::printf("%f\n", static_cast<double>(writes) * kBytes / taken.count());
}
