// One endpoint writes two blocks into the slots that another has lent it. They would usually be in two processes.

#include <crossdock/endpoint.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <iostream>
#include <string>

int main() {
  using namespace std::chrono_literals;

  // Memory must outlive its endpoint, unless Memory::keeper holds it.
  std::string cache = "................";
  std::string computed = "aaaabbbbccccdddd";
  const crossdock::BlockShape block{.size = 4};

  crossdock::Endpoint decode({.name = "decode-0", .listen = "127.0.0.1"});
  const crossdock::Region target = decode.register_memory({.data = cache.data(), .nbytes = cache.size()});
  const std::array<std::int64_t, 2> slots{3, 0};
  const std::string ticket = decode.export_span(target.blocks(slots, block), crossdock::Access::write);

  crossdock::Endpoint prefill({.name = "prefill-0", .listen = "127.0.0.1"});
  const crossdock::Region source = prefill.register_memory({.data = computed.data(), .nbytes = computed.size()});
  const std::array<std::int64_t, 2> ids{1, 2};
  prefill.write(source.blocks(ids, block), prefill.open(ticket), {.notify = "request-7"}).wait();

  const crossdock::Notification note = decode.notifications(5s).at(0);
  decode.revoke(ticket).wait();
  std::cout << note.payload << " from " << note.peer.name() << ": " << cache << '\n';
}
