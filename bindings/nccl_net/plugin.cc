// The entry points of libnccl-net-crossdock.so. NCCL sees one device, behind which the engine chooses the NICs.

#include <map>
#include <mutex>

#include "bindings/nccl_net/interfaces.h"
#include "bindings/nccl_net/receiver.h"
#include "bindings/nccl_net/reporting.h"
#include "bindings/nccl_net/sender.h"

namespace crossdock::nccl_net {
namespace {

constexpr const char* kName = "crossdock";
constexpr int kMaxConnections = 1 << 16;

Connection& connection_of(void* pointer) { return *static_cast<Connection*>(pointer); }

std::size_t checked_size(int nbytes) {
  if (nbytes < 0) throw Misuse("a request's size is negative");
  return static_cast<std::size_t>(nbytes);
}

// This call must not fail: NCCL 2.28 and 2.29.2 then call a null pointer. So `count_devices` starts the network.
Result init(Logger logger) {
  use_logger(logger);
  return Result::success;
}

Result count_devices(int* count) {
  *count = 0;
  return to_result([&] {
    Network::get();
    *count = 1;
  });
}

// With no PCI path, NCCL places the device at a CPU. With no grouped receives, each connection has one user, and tags
// have no meaning.
Result get_properties(int /*device*/, Properties* properties) {
  return to_result([&] {
    static const int speed = megabits_per_second(Network::get().endpoint());
    *properties = {.name = kName,
                   .memory_kinds = kHostMemory,
                   .megabits_per_second = speed,
                   .max_connections = kMaxConnections,
                   .max_grouped_receives = 1};
  });
}

Result listen(int /*device*/, void* handle, void** listener) {
  *listener = nullptr;
  return to_result([&] {
    auto made = std::make_unique<Listener>();
    made->handle().write(handle);
    *listener = made.release();
  });
}

// NCCL repeats the call with the same handle, and with nothing else that could hold the state of the attempt.
Result connect(int /*device*/, void* handle, void** sender, void** /*offload*/) {
  struct Attempts {
    std::mutex mutex;
    std::map<std::string, std::unique_ptr<Sender>> by_ticket;
  };
  *sender = nullptr;
  return to_result([&] {
    static Attempts& attempts = *new Attempts;
    const Handle listener = Handle::read(handle);
    const std::scoped_lock lock(attempts.mutex);
    auto earlier = attempts.by_ticket.extract(listener.ticket);
    auto attempt = earlier ? std::move(earlier.mapped()) : std::make_unique<Sender>(listener);
    if (attempt->is_connected()) {
      *sender = static_cast<Connection*>(attempt.release());
    } else {
      attempts.by_ticket.emplace(listener.ticket, std::move(attempt));
    }
  });
}

Result accept(void* listener, void** receiver, void** /*offload*/) {
  *receiver = nullptr;
  return to_result([&] { *receiver = static_cast<Connection*>(static_cast<Listener*>(listener)->accept().release()); });
}

Result register_memory(void* connection, void* data, std::size_t nbytes, int kind, void** registration) {
  *registration = nullptr;
  return to_result([&] {
    if (kind != kHostMemory) throw Misuse("the plugin takes only host memory");
    *registration = connection_of(connection).register_memory(static_cast<char*>(data), nbytes);
  });
}

// After a failed set-up, NCCL deregisters and closes even what it never got. It frees no memory whose deregistration
// has failed.
Result deregister_memory(void* connection, void* registration) {
  if (!connection || !registration) return Result::success;
  return to_result([&] { connection_of(connection).deregister(static_cast<Registration*>(registration)); });
}

Result send(void* sender, void* data, int nbytes, int /*tag*/, void* registration, void** request) {
  *request = nullptr;
  return to_result([&] {
    *request = static_cast<Sender&>(connection_of(sender))
                   .send(static_cast<char*>(data), checked_size(nbytes), static_cast<Registration*>(registration));
  });
}

Result receive(void* receiver, int count, void** data, int* sizes, int* /*tags*/, void** registrations,
               void** request) {
  *request = nullptr;
  return to_result([&] {
    if (count != 1) throw Misuse("the plugin takes no grouped receives");
    *request =
        static_cast<Receiver&>(connection_of(receiver))
            .receive(static_cast<char*>(*data), checked_size(*sizes), static_cast<Registration*>(*registrations));
  });
}

// Host memory needs no flush, and a null request says so.
Result flush(void* /*receiver*/, int /*count*/, void** /*data*/, int* /*sizes*/, void** /*registrations*/,
             void** request) {
  *request = nullptr;
  return Result::success;
}

Result test(void* request, int* done, int* sizes) {
  *done = 0;
  return to_result([&] {
    auto* own = static_cast<Request*>(request);
    if (!own || !own->connection) throw Misuse("a request that has ended was tested again");
    const std::optional<std::size_t> nbytes = own->connection->test(*own);
    *done = nbytes ? 1 : 0;
    if (nbytes && sizes) *sizes = static_cast<int>(*nbytes);
  });
}

Result close_connection(void* connection) {
  const std::unique_ptr<Connection> owned(static_cast<Connection*>(connection));
  return owned ? to_result([&] { owned->close(); }) : Result::success;
}

Result close_listener(void* listener) {
  delete static_cast<Listener*>(listener);
  return Result::success;
}

}  // namespace

extern "C" CROSSDOCK_API constexpr Plugin ncclNetPlugin_v8 = {.name = kName,
                                                              .init = init,
                                                              .count_devices = count_devices,
                                                              .get_properties = get_properties,
                                                              .listen = listen,
                                                              .connect = connect,
                                                              .accept = accept,
                                                              .register_memory = register_memory,
                                                              .deregister_memory = deregister_memory,
                                                              .send = send,
                                                              .receive = receive,
                                                              .flush = flush,
                                                              .test = test,
                                                              .close_sender = close_connection,
                                                              .close_receiver = close_connection,
                                                              .close_listener = close_listener};

}  // namespace crossdock::nccl_net
