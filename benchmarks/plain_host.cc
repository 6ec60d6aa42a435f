// Bare loops on the host: into mapped memory, by cross-memory calls, and over one loopback TCP stream.

#include <netinet/in.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "benchmarks/plain.h"

namespace {

using plain::Ids;
using plain::require;
using plain::Workload;

constexpr unsigned kRounds = 15;

char* touched_pool(const Workload& workload, int sharing) {
  void* memory = mmap(nullptr, workload.pool, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
  require(memory != MAP_FAILED, "mmap");
  return static_cast<char*>(std::memset(memory, 1, workload.pool));
}

std::vector<iovec> iovecs_of(const Workload& workload, char* pool, const Ids& ids) {
  std::vector<iovec> blocks;
  blocks.reserve(ids.size());
  for (const std::uint64_t id : ids) blocks.push_back({pool + id * workload.size, workload.size});
  return blocks;
}

void time_mapped(const Workload& workload, const char* loop, char* ours, char* shared,
                 void (*copy)(char*, const char*, std::size_t)) {
  for (const bool writes : {true, false}) {
    workload.report(loop, writes, kRounds, [&](const Ids& here, const Ids& there) {
      for (std::size_t n = 0; n < workload.blocks; ++n) {
        char* local = ours + here[n] * workload.size;
        char* remote = shared + there[n] * workload.size;
        copy(writes ? remote : local, writes ? local : remote, workload.size);
      }
    });
  }
}

/// Sends or receives all the blocks. Over TCP, a write ends when its receiver acknowledges it, and a read starts with a
/// request.
void move_blocks(int socket, std::vector<iovec> blocks, bool sends) {
  for (std::size_t next = 0; next < blocks.size();) {
    const auto count = static_cast<int>(std::min<std::size_t>(256, blocks.size() - next));
    const ssize_t moved = (sends ? writev : readv)(socket, &blocks[next], count);
    require(moved > 0, "stream");
    for (auto left = static_cast<std::size_t>(moved); left > 0;) {
      iovec& block = blocks[next];
      const std::size_t taken = std::min(left, block.iov_len);
      block = {static_cast<char*>(block.iov_base) + taken, block.iov_len - taken};
      left -= taken;
      next += block.iov_len == 0 ? 1 : 0;
    }
  }
}

void send_byte(int socket) { require(write(socket, "", 1) == 1, "write"); }

void receive_byte(int socket) {
  char byte = 0;
  require(read(socket, &byte, 1) == 1, "read");
}

[[noreturn]] void run_peer(const Workload& workload, char* pool, const sockaddr_in& address) {
  prctl(PR_SET_PTRACER, getppid());
  std::memset(pool, 2, workload.pool);
  std::vector<std::vector<iovec>> id_sets;
  for (unsigned round = 0; round < kRounds; ++round)
    id_sets.push_back(iovecs_of(workload, pool, workload.random_ids(plain::kSets + round % plain::kSets)));
  const int stream = socket(AF_INET, SOCK_STREAM, 0);
  require(connect(stream, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0, "connect");
  for (const auto& blocks : id_sets) {
    move_blocks(stream, blocks, false);
    send_byte(stream);
  }
  for (const auto& blocks : id_sets) {
    receive_byte(stream);
    move_blocks(stream, blocks, true);
  }
  _exit(0);
}

}  // namespace

int main(int count, char** arguments) {
  const Workload workload(count, arguments);
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t length = sizeof address;
  auto* raw = reinterpret_cast<sockaddr*>(&address);
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  require(bind(listener, raw, length) == 0 && listen(listener, 1) == 0 && getsockname(listener, raw, &length) == 0,
          "listen");

  char* theirs = touched_pool(workload, MAP_PRIVATE);
  const pid_t peer = fork();
  if (peer == 0) run_peer(workload, theirs, address);
  char* ours = touched_pool(workload, MAP_PRIVATE);
  char* shared = touched_pool(workload, MAP_SHARED);
  const int stream = accept(listener, nullptr, nullptr);

  time_mapped(workload, "memcpy", ours, shared,
              [](char* to, const char* from, std::size_t size) { std::memcpy(to, from, size); });
#ifdef __AVX2__
  time_mapped(workload, "streaming stores", ours, shared, [](char* to, const char* from, std::size_t size) {
    for (std::size_t at = 0; at < size; at += sizeof(__m256i)) {
      _mm256_stream_si256(reinterpret_cast<__m256i*>(to + at),
                          _mm256_load_si256(reinterpret_cast<const __m256i*>(from + at)));
    }
  });
#endif
  for (const bool writes : {true, false}) {
    workload.report("cross-memory", writes, kRounds, [&](const Ids& here, const Ids& there) {
      const std::vector<iovec> local = iovecs_of(workload, ours, here);
      const std::vector<iovec> remote = iovecs_of(workload, theirs, there);
      for (std::size_t first = 0; first < workload.blocks; first += 1024) {
        const std::size_t batch = std::min<std::size_t>(1024, workload.blocks - first);
        require(
            (writes ? process_vm_writev : process_vm_readv)(peer, &local[first], batch, &remote[first], batch, 0) > 0,
            "cross-memory");
      }
    });
  }
  for (const bool writes : {true, false}) {
    workload.report("tcp", writes, kRounds, [&](const Ids& here, const Ids&) {
      if (!writes) send_byte(stream);
      move_blocks(stream, iovecs_of(workload, ours, here), writes);
      if (writes) receive_byte(stream);
    });
  }
  waitpid(peer, nullptr, 0);
}
