#include <thread>

#include "engine/endpoint/engine.h"
#include "engine/os/system.h"

namespace crossdock {

struct Loan::Held {
  Held(std::shared_ptr<RemoteState> opened, std::shared_ptr<const Routing> routed)
      : holding(std::move(opened)), routing(std::move(routed)) {
    routing->claim->enter();
  }
  ~Held() {
    if (!holding->peer->core->fork_guard.inherited()) routing->claim->leave();
  }
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;

  std::shared_ptr<RemoteState> holding;
  std::shared_ptr<const Routing> routing;
};

void* Loan::data() const { return os::pointer(held_->routing->located.patterns().front().base); }

bool Loan::owner_lives() const { return held_->routing->claim->owner_lives(); }

std::optional<Loan> Endpoint::map(const Remote& remote, Place local) {
  // It has the owner confirm the ticket, and fails as any transfer would.
  read(remote.slice(0, 0), {}).wait();
  const std::shared_ptr<RemoteState>& holding = remote.sources().front();
  for (const Instant deadline = deadline_after(core_->settings.timeout);; std::this_thread::sleep_for(200us)) {
    const auto lock = core_->enter();
    const auto routing = core_->router.confirm(holding) ? core_->router.routing(holding, local, 0) : nullptr;
    if (!routing) {
      if (Clock::now() < deadline || holding->peer->imported == kNever) continue;
      throw Error(Fault::timeout, fmt::format("the memory of {} was not mapped within {}", holding->peer->label(),
                                              in_seconds(core_->settings.timeout)));
    }
    require_access(holding->grant.value().access, Access::read_write);
    if (!routing->only || !routing->only->maps_memory() || routing->located.runs() != 1) return {};
    return Loan(std::make_shared<Loan::Held>(holding, routing));
  }
}

}  // namespace crossdock
