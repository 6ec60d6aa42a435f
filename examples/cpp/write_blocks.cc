// A prefill endpoint writes two blocks into the slots that a decode endpoint has set aside.

#include <crossdock/endpoint.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <iostream>
#include <string>

int main() {
  using namespace std::chrono_literals;

  // Registered memory must outlive its endpoint, unless Memory::keeper owns the memory.
  std::string cache = "................";
  std::string computed = "aaaabbbbccccdddd";
  const crossdock::BlockShape block{.size = 4};

  // The owner exports a ticket for slots 3 and 0 of its cache.
  crossdock::Endpoint decode({.name = "decode-0", .listen = "127.0.0.1"});
  const crossdock::Region target = decode.register_memory({.data = cache.data(), .nbytes = cache.size()});
  const std::array<std::int64_t, 2> slots{3, 0};
  const std::string ticket = decode.export_span(target.blocks(slots, block), crossdock::Access::write);

  // The holder, which is usually another process, writes its blocks 1 and 2 through the ticket.
  crossdock::Endpoint prefill({.name = "prefill-0", .listen = "127.0.0.1"});
  const crossdock::Region source = prefill.register_memory({.data = computed.data(), .nbytes = computed.size()});
  const std::array<std::int64_t, 2> ids{1, 2};
  prefill.write(source.blocks(ids, block), prefill.open(ticket), {.notify = "request-7"}).wait();

  // The notification arrives after the data. Once the revoke has succeeded, no peer can write to the slots.
  const crossdock::Notification notification = decode.notifications(5s).at(0);
  decode.revoke(ticket).wait();
  std::cout << notification.payload << " from " << notification.peer.name() << ": " << cache << '\n';
}
