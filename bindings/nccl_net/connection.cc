#include "bindings/nccl_net/connection.h"

#include <algorithm>
#include <limits>

#include "bindings/nccl_net/reporting.h"

namespace crossdock::nccl_net {

std::uint64_t Registration::offset_of(const char* data, std::size_t nbytes) const {
  const std::uint64_t offset = reinterpret_cast<std::uintptr_t>(data) - reinterpret_cast<std::uintptr_t>(buffer.data);
  if (offset > buffer.region.nbytes() || nbytes > buffer.region.nbytes() - offset) {
    throw Misuse("a request's bytes are not all in the memory that was registered for it");
  }
  return offset;
}

Connection::Connection(std::unique_ptr<Mailbox> mailbox, Handle other_end)
    : mailbox_(std::move(mailbox)), other_end_(std::move(other_end)) {}

Registration* Connection::register_memory(char* data, std::size_t nbytes) {
  const std::scoped_lock lock(mutex_);
  const auto free = std::ranges::find_if(registrations_, [](const auto& taken) { return !taken; });
  const auto index = static_cast<std::size_t>(free - registrations_.begin());
  if (index > std::numeric_limits<std::uint16_t>::max()) throw Misuse("a connection has too many registrations");
  if (index == registrations_.size()) registrations_.emplace_back();
  registrations_[index] = std::make_unique<Registration>(
      Registration{.buffer = Network::get().memory().add(data, nbytes), .index = static_cast<std::uint16_t>(index)});
  return registrations_[index].get();
}

void Connection::deregister(const Registration* registration) {
  const std::scoped_lock lock(mutex_);
  for (std::unique_ptr<Registration>& known : registrations_) {
    if (known.get() == registration) return release(known);
  }
  throw Misuse("the memory is not registered with this connection");
}

void Connection::close() {
  const std::scoped_lock lock(mutex_);
  for (std::unique_ptr<Registration>& registration : registrations_) {
    if (registration) release(registration);
  }
}

void Connection::release(std::unique_ptr<Registration>& registration) {
  if (stop_users_of(*registration)) {
    fail(std::make_exception_ptr(Error(Fault::cancelled, "memory was deregistered while a request used it")));
  }
  if (!registration->ticket.empty()) Network::get().endpoint().revoke(registration->ticket).wait();
  const std::unique_ptr<Registration> released = std::move(registration);
  Network::get().memory().remove(released->buffer);
}

std::optional<std::size_t> Connection::test(Request& request) {
  return unless_failed([&]() -> std::optional<std::size_t> {
    read_messages();
    if (!has_ended(request)) return {};
    request.connection = nullptr;
    request.registration = nullptr;
    request.transfer.reset();
    return request.nbytes;
  });
}

bool Connection::has_succeeded(const Transfer& transfer) {
  if (!transfer.done()) return false;
  if (const Error* error = transfer.error()) throw Error(*error);
  return true;
}

void Connection::fail(const std::exception_ptr& error) noexcept {
  if (failure_) return;
  failure_ = error;
  mailbox_->revoke();
}

}  // namespace crossdock::nccl_net
