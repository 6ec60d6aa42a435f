#include "bindings/python/ticket_exchange.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "bindings/python/polling.h"

namespace crossdock::python {
namespace {

// Reads that take longer are cancelled, and left to the scheduler, which keeps the call's timeout.
constexpr Duration kLongestReads = std::chrono::milliseconds(100);

// How msgpack encodes no bytes, and how it begins bytes whose length follows as 16 bits.
constexpr std::string_view kNoBytes{"\xc4\x00", 2};
constexpr char kBytes16 = '\xc5';
constexpr std::size_t kBytes16Header = 3;

/// Returns what comes before the ticket in a message with blanks.
std::string_view head_of(std::string_view blank) {
  return blank.substr(0, blank.size() - kNoBytes.size() - kBlankNumber.size());
}

std::string filled_in(std::string_view blank, std::string_view ticket, std::uint64_t number) {
  std::string message(head_of(blank));
  message += {kBytes16, static_cast<char>(ticket.size() >> 8U), static_cast<char>(ticket.size())};
  message.append(ticket).append(kBlankNumber);
  fill_in_number(message, number);
  return message;
}

}  // namespace

TicketExchange::TicketExchange(Mailbox& mailbox, MessageCounts counts, std::vector<Part> sends,
                               std::vector<Part> receives)
    : mailbox_(mailbox), counts_(counts), sends_(std::move(sends)), receives_(std::move(receives)) {
  const std::string blanks = std::string(kNoBytes).append(kBlankNumber);
  const auto is_valid = [&](const Part& part, bool may_be_taken) {
    return part.ring < mailbox.rings() && counts.has_rank(part.rank) &&
           (part.message.ends_with(blanks) || (may_be_taken && part.message.empty()));
  };
  if (!std::ranges::all_of(sends_, [&](const Part& send) { return is_valid(send, false); }) ||
      !std::ranges::all_of(receives_, [&](const Part& receive) { return is_valid(receive, true); })) {
    throw std::invalid_argument("a part of an exchange has a wrong rank or message");
  }
}

bool TicketExchange::send() {
  const auto can_put = [&](const Part& part) { return mailbox_.can_put(part.ring); };
  if (!std::ranges::all_of(sends_, can_put) || !std::ranges::all_of(receives_, can_put)) return false;
  for (Part& send : sends_) {
    if (send.tensor.nbytes() > 0) {
      tickets_.push_back(send.ticket = mailbox_.endpoint().export_span(std::exchange(send.tensor, {}), Access::read));
    }
    send.message = filled_in(send.message, send.ticket, counts_.sent[send.rank]);
    if (send.message.size() > Mailbox::kMaxPayloadBytes) return false;
  }
  for (const Part& send : sends_) {
    ++counts_.sent[send.rank];
    mailbox_.put(send.ring, send.message);
  }
  return true;
}

bool TicketExchange::receive(Duration patience) {
  const Instant deadline = Clock::now() + patience;
  const auto is_ready = [&](Part& receive) {
    return mailbox_.can_put(receive.ring) && await_ticket(receive, deadline);
  };
  if (!std::ranges::all_of(receives_, is_ready) || !read_tensors()) return false;
  for (const Part& receive : receives_) {
    if (!receive.message.empty()) {
      mailbox_.pop(receive.ring);
      ++counts_.received[receive.rank];
    }
    mailbox_.put(receive.ring, receive.ack);
  }
  return true;
}

// Any message but the very one that is expected is left for the scheduler, which knows what to make of it.
bool TicketExchange::await_ticket(Part& receive, Instant deadline) {
  if (receive.message.empty()) return true;
  const std::optional<std::string_view> payload = await_payload(mailbox_, receive.ring, deadline);
  const std::size_t start = head_of(receive.message).size() + kBytes16Header;
  if (!payload || payload->size() < start + kBlankNumber.size()) return false;
  receive.ticket = payload->substr(start, payload->size() - start - kBlankNumber.size());
  return *payload == filled_in(receive.message, receive.ticket, counts_.received[receive.rank]);
}

bool TicketExchange::read_tensors() {
  Endpoint& endpoint = mailbox_.endpoint();
  ScopedTransfers reads(receives_.size());
  for (const Part& receive : receives_) {
    if (receive.tensor.nbytes() == 0) continue;
    reads.add(
        endpoint.read(endpoint.open(receive.ticket), receive.tensor, {.signal = mailbox_.read_signal(receive.ring)}));
  }
  return reads.succeed_within(kLongestReads);
}

std::size_t TicketExchange::take_acks(Duration patience) {
  const Instant deadline = Clock::now() + patience;
  std::size_t taken = 0;
  for (; taken < sends_.size() && await_payload(mailbox_, sends_[taken].ring, deadline) == sends_[taken].ack; ++taken) {
    mailbox_.pop(sends_[taken].ring);
  }
  if (taken == sends_.size()) revoke();
  return taken;
}

void TicketExchange::revoke() {
  std::erase_if(tickets_, [&](const std::string& ticket) {
    Transfer revocation = mailbox_.endpoint().revoke(ticket);
    if (revocation.done() && !revocation.error()) return true;
    mailbox_.keep(std::move(revocation));
    return false;
  });
}

}  // namespace crossdock::python
