#include "bindings/nccl_net/messages.h"

#include <cstring>
#include <type_traits>

namespace crossdock::nccl_net {

static_assert(std::has_unique_object_representations_v<Header>, "padding would leak the contents of memory");

void Handle::write(void* bytes) const {
  if (ticket.size() > kMaxTicketBytes)
    throw Error(Fault::failed, "the endpoint's address is too long for NCCL's handle");
  std::string encoded(reinterpret_cast<const char*>(&mailbox), sizeof mailbox);
  encoded += static_cast<char>(ticket.size());
  encoded += ticket;
  encoded.resize(kHandleBytes);
  encoded.copy(static_cast<char*>(bytes), kHandleBytes);
}

Handle Handle::read(const void* bytes) {
  const std::string_view encoded(static_cast<const char*>(bytes), kHandleBytes);
  Handle handle;
  std::memcpy(&handle.mailbox, bytes, sizeof mailbox);
  handle.ticket = encoded.substr(sizeof mailbox + 1, static_cast<std::uint8_t>(encoded[sizeof mailbox]));
  return handle;
}

std::string Header::encode(std::string_view body) const {
  std::string payload;
  payload.reserve(sizeof *this + body.size());
  payload.append(reinterpret_cast<const char*>(this), sizeof *this).append(body);
  return payload;
}

std::optional<Message> Message::decode(std::string payload) {
  if (payload.size() < sizeof(Header)) return {};
  Header header;
  std::memcpy(&header, payload.data(), sizeof header);
  return Message{header, std::move(payload)};
}

}  // namespace crossdock::nccl_net
