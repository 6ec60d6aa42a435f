// The methods of Endpoint that export, revoke, open and map tickets.

#include <set>

#include "crossdock/endpoint.h"
#include "crossdock/limits.h"
#include "engine/channel/await_route.h"
#include "engine/endpoint/endpoint_parts.h"
#include "engine/os/system.h"

namespace crossdock {
namespace {

Ticket::Part part_of(std::string name, const Span& span, std::string description) {
  if (description.size() > limits::kDescriptionBytes) {
    throw std::invalid_argument(
        fmt::format("a span's description may have at most {} bytes", limits::kDescriptionBytes));
  }
  Ticket::Part part{.name = std::move(name), .nbytes = span.nbytes(), .description = std::move(description)};
  if (span.layout().runs() == 1) part.phase = span.layout().patterns().front().base % sizeof(std::uint64_t);
  return part;
}

std::string issue(EndpointParts& parts, Ticket ticket, const Span& span, const After& after) {
  const LocalEndpoint& local = parts.local();
  local.require_own_process();
  if (ticket.access < Access::read || ticket.access > Access::read_write) throw std::invalid_argument("unknown access");
  ticket.owner = local.incarnation();
  ticket.owner_name = local.name();
  ticket.owner_addresses = local.addresses();
  ticket.credential = parts.exports().add(span, ticket.access, work_before(after, span));
  return ticket.encode();
}

}  // namespace

std::string Endpoint::export_span(const Span& span, Access access, const After& after, std::string description) {
  return issue(*parts_, {.access = access, .parts = {part_of("", span, std::move(description))}}, span, after);
}

std::string Endpoint::export_named(std::span<const NamedSpan> spans, Access access, const After& after) {
  Ticket ticket{.access = access, .named = true};
  std::vector<Span> joined;
  std::set<std::string_view> names;
  for (const auto& [name, span, description] : spans) {
    if (name.size() > limits::kNameBytes) {
      throw std::invalid_argument(fmt::format("a span's name may have at most {} bytes", limits::kNameBytes));
    }
    if (!names.insert(name).second)
      throw std::invalid_argument(fmt::format("the name '{}' is used twice", printable(name)));
    ticket.parts.push_back(part_of(name, span, description));
    joined.push_back(span);
  }
  return issue(*parts_, std::move(ticket), Span::join(joined), after);
}

Transfer Endpoint::revoke(std::string_view ticket) {
  const Ticket decoded = Ticket::decode(ticket);
  if (decoded.owner != parts_->local().incarnation()) {
    throw std::invalid_argument(fmt::format("only its owner, {}, can revoke this ticket, and only until it restarts",
                                            printable(decoded.owner_name)));
  }
  parts_->local().require_open();
  return parts_->revoker().fence(parts_->exports().withdraw(decoded.credential, timeout()), timeout());
}

Remote Endpoint::open(std::string_view ticket) {
  Ticket decoded = Ticket::decode(ticket);
  parts_->local().require_open();
  const std::shared_ptr<Pairing> pairing =
      parts_->peers().find_or_make(decoded.owner, decoded.owner_name, decoded.owner_addresses);
  const std::scoped_lock lock(pairing->peer().mutex());
  parts_->local().require_open();  // The endpoint may have closed before this peer was in its table.
  return Remote(PeerParts::of(pairing->peer()).send().tickets().open(std::move(decoded)));
}

/// A loan counts as a copy in flight through the ticket for as long as it lives.
struct Loan::Held {
  Held(std::shared_ptr<RemoteState> its_remote, std::shared_ptr<const TicketRoute> its_route)
      : remote(std::move(its_remote)), route(std::move(its_route)) {
    route->inflight->enter();
  }
  ~Held() {
    if (!fork_guard.inherited()) route->inflight->leave();
  }
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;

  std::shared_ptr<RemoteState> remote;
  std::shared_ptr<const TicketRoute> route;
  os::ForkGuard fork_guard;
};

void* Loan::data() const { return os::pointer(held_->route->located.patterns().front().base); }

bool Loan::owner_lives() const { return held_->route->inflight->owner_lives(); }

std::optional<Loan> Endpoint::map(const Remote& remote, Place local) {
  // An empty read has the owner confirm the ticket, and fails as any transfer would.
  read(remote.slice(0, 0), {}).wait();

  const std::shared_ptr<RemoteState>& state = remote.sources().front();
  SendState& send = PeerParts::of(*state->peer).send();
  const auto route = await_route(parts_->local(), send, state, local, Access::read_write);
  if (!route->only_link || !route->only_link->maps_memory() || route->located.runs() != 1) return {};
  return Loan(std::make_shared<Loan::Held>(state, route));
}

}  // namespace crossdock
