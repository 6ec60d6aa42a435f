#include "engine/rdma/port_table.h"

#include <sys/epoll.h>

#include "engine/os/log.h"
#include "engine/os/text.h"

namespace crossdock {

PortTable::PortTable(const BackendContext& context, std::vector<Port> ports)
    : workers_(context.workers), worker_count_(context.settings.threads), channels_(ports.size()) {
  add_version(std::move(ports));
}

std::shared_ptr<PortTable> PortTable::start(const BackendContext& context, std::vector<Port> ports) {
  auto table = std::make_shared<PortTable>(context, std::move(ports));
  for (std::size_t index = 0; index < table->addresses().size(); ++index) {
    if (table->addresses()[index].active) continue;
    std::make_shared<os::FunctionTask>(context.connect_pool, [table, index] { return table->watch(index); })->wake();
  }
  return table;
}

void PortTable::add_version(std::vector<Port> ports) {
  Version& version = versions_.emplace_back(std::move(ports));
  for (const Port& port : version.ports) version.addresses.push_back(port.address);
  current_ = &version;
}

os::Next PortTable::watch(std::size_t index) {
  std::optional<Port> active = at(index).read_events();
  if (!active) return {.fd = at(index).event_descriptor, .events = EPOLLIN};
  log(LogLevel::info, fmt::format("{} has come up", active->address.name));
  const std::scoped_lock lock(versions_mutex_);
  std::vector<Port> ports = versions_.back().ports;
  ports[index] = std::move(*active);
  add_version(std::move(ports));
  return os::Next::finished();
}

std::shared_ptr<CompletionChannel> PortTable::completion_channel(std::size_t index) {
  const std::scoped_lock lock(channels_mutex_);
  Channels& channels = channels_.at(index);
  if (channels.all.size() == worker_count_) return channels.all[channels.uses++ % worker_count_];
  std::shared_ptr<CompletionChannel> channel = at(index).nic->create_completion_channel();
  if (!channel) return nullptr;
  std::make_shared<os::FunctionTask>(workers_, [channel] {
    channel->dispatch();
    return os::Next{.fd = channel->descriptor(), .events = EPOLLIN};
  })->wake();
  return channels.all.emplace_back(std::move(channel));
}

}  // namespace crossdock
