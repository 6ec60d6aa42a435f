// A copy that stalls in a page fault must stall nothing else.

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <atomic>
#include <csignal>
#include <future>
#include <thread>

#include "crossdock/endpoint.h"
#include "engine/os/mapping.h"
#include "engine/os/system.h"

namespace crossdock {
namespace {

constexpr std::size_t kPageBytes = 64 << 10;

std::atomic<bool> fault_began = false;
std::atomic<bool> fault_may_end = false;

void stall_in_fault(int /*signal*/, siginfo_t* info, void* /*context*/) {
  fault_began = true;
  while (!fault_may_end) std::this_thread::yield();
  mprotect(os::pointer(os::address_of(info->si_addr) / kPageBytes * kPageBytes), kPageBytes, PROT_READ);
}

TEST(PageFault, InASmallCopyHoldsUpNoOtherTransfer) {
  Endpoint holder({.listen = "127.0.0.1", .transports = {{"shm"}}});
  Endpoint owner({.listen = "127.0.0.1", .transports = {{"shm"}}});
  const Remote remote = holder.open(owner.export_span(owner.allocate(16)));
  const os::Mapping page(kPageBytes);
  const Span slow = holder.borrow({.data = page.data(), .nbytes = 8});
  const Region quick = holder.allocate(8);
  holder.write(quick, remote.slice(8, 16)).wait();

  struct sigaction stall{};
  struct sigaction before{};
  stall.sa_sigaction = stall_in_fault;
  stall.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &stall, &before);
  mprotect(page.data(), kPageBytes, PROT_NONE);
  std::thread stalled([&] { holder.write(slow, remote.slice(0, 8)).wait(); });
  while (!fault_began) std::this_thread::yield();

  auto other = std::async(std::launch::async, [&] { holder.write(quick, remote.slice(8, 16)).wait(); });
  EXPECT_EQ(other.wait_for(20s), std::future_status::ready);
  fault_may_end = true;
  stalled.join();
  sigaction(SIGSEGV, &before, nullptr);
}

}  // namespace
}  // namespace crossdock
