// NCCL's calls are declared here, from its stable binary interface, so that the build needs no header. A user's libnccl
// usually comes with torch, whose headers an isolated build doesn't see.

#include "backends/nccl/library.h"

#include <dlfcn.h>

#include <vector>

#include "crossdock/error.h"
#include "engine/os/module.h"
#include "engine/os/text.h"

namespace crossdock::nccl {
namespace {

constexpr const char* kLibraryName = "libnccl.so.2";
constexpr int kOldestVersion = 21403;  // The first version with non-blocking communicators.
constexpr int kSuccess = 0;
constexpr int kInProgress = 7;
constexpr int kUint8 = 1;

/// ncclConfig_t as of kOldestVersion. Later versions of NCCL give their newer fields default values.
struct Config {
  std::size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = kOldestVersion;
  int blocking = 0;
};

// A process can have only one libnccl. So prefer the one that is loaded already, then the one that torch would load,
// and only then the system's.
void* open_library() {
  if (void* loaded = dlopen(kLibraryName, RTLD_LAZY | RTLD_NOLOAD)) return loaded;
  if (void* bundled = dlopen((os::own_folder() / "../nvidia/nccl/lib" / kLibraryName).c_str(), RTLD_LAZY))
    return bundled;
  if (void* installed = dlopen(kLibraryName, RTLD_LAZY)) return installed;
  throw Error(Fault::no_route, fmt::format("{}; install a CUDA build of torch, or NCCL", os::last_loader_error()));
}

struct Library {
  template <class Function>
  Function* find(const char* name) const {
    void* function = dlsym(handle, name);
    if (!function) throw Error(Fault::no_route, fmt::format("libnccl lacks {}; version 2.14 or later is needed", name));
    return reinterpret_cast<Function*>(function);
  }

  void check(int result, std::string_view doing) const {
    if (result == kSuccess || result == kInProgress) return;
    const std::string_view detail = last_error(nullptr);
    throw Error(Fault::failed,
                fmt::format("NCCL cannot {}: {}", doing, printable(detail.empty() ? error_text(result) : detail)));
  }

  using Transfer = int(const void*, std::size_t, int, int, void*, void*);

  void* handle = open_library();
  int (*make_id)(UniqueId*) = find<int(UniqueId*)>("ncclGetUniqueId");
  int (*start)(void**, int, UniqueId, int,
               Config*) = find<int(void**, int, UniqueId, int, Config*)>("ncclCommInitRankConfig");
  int (*abort)(void*) = find<int(void*)>("ncclCommAbort");
  int (*state)(void*, int*) = find<int(void*, int*)>("ncclCommGetAsyncError");
  int (*begin_group)() = find<int()>("ncclGroupStart");
  int (*end_group)() = find<int()>("ncclGroupEnd");
  Transfer* send = find<Transfer>("ncclSend");
  Transfer* receive = find<Transfer>("ncclRecv");
  const char* (*error_text)(int) = find<const char*(int)>("ncclGetErrorString");
  const char* (*last_error)(void*) = find<const char*(void*)>("ncclGetLastError");
};

const Library& library() {
  static const Library loaded;
  return loaded;
}

}  // namespace

std::string library_unavailable_reason(bool thorough) {
  try {
    if (thorough) dlclose(Library().handle);
  } catch (const Error& error) {
    return error.what();
  }
  return {};
}

void load_library() { library(); }

UniqueId make_unique_id() {
  UniqueId id{};
  library().check(library().make_id(&id), "start");
  return id;
}

Communicator::Communicator(const UniqueId& id, int rank) : abort_(library().abort), peer_(1 - rank) {
  Config config;
  library().check(library().start(&handle_, 2, id, rank, &config), "make a communicator");
}

Communicator::~Communicator() { abort_(handle_); }

bool Communicator::ready_for_call() {
  int state = kSuccess;
  library().check(library().state(handle_, &state), "tell its state");
  library().check(state, "reach the peer");
  return state == kSuccess;
}

void Communicator::begin_group() { library().check(library().begin_group(), "begin a group"); }

void Communicator::send(const void* data, std::size_t size, void* stream) {
  library().check(library().send(data, size, kUint8, peer_, handle_, stream), "send");
}

void Communicator::receive(void* data, std::size_t size, void* stream) {
  library().check(library().receive(data, size, kUint8, peer_, handle_, stream), "receive");
}

void Communicator::end_group() { library().check(library().end_group(), "launch a group"); }

}  // namespace crossdock::nccl
