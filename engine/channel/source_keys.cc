#include "engine/channel/source_keys.h"

#include "engine/os/blocking_task.h"
#include "engine/os/interruptible_wait.h"

namespace crossdock {

// Each task registers one piece, so that a huge buffer doesn't keep others from the blocking pool.
std::shared_ptr<const Keys> register_source(const LocalEndpoint& endpoint, NicSet& nics, const Span& source,
                                            NicMask also) {
  const auto keys = std::make_shared<std::shared_ptr<const Keys>>();
  const auto register_piece = [&nics, also, keys, region = source.sources()[source.layout().patterns().front().tag]] {
    const AccessGuard::Ref access = RegionState::enter(region);
    const std::shared_ptr<const Buffer> buffer = region->buffer();
    if (nics.ensure_registered(*buffer, NicSet::Use::local, also)) *keys = nics.local_keys(*buffer);
  };
  while (!*keys) {
    const auto task = os::BlockingTask::start(endpoint.context().blocking_pool, register_piece);
    poll_interruptibly(Duration::max(), [&] {
      endpoint.require_open();
      return task->done();
    });
  }
  return *keys;
}

KeyTable source_keys(const LocalEndpoint& endpoint, NicSet& nics, std::size_t nic, const Span& source) {
  const std::shared_ptr<const Keys> keys = register_source(endpoint, nics, source, nic_bit(nic));
  if (!keys->has(nic)) {
    throw Error(Fault::failed, fmt::format("{} can't register the source's memory", nics.addresses()[nic].name));
  }
  KeyTable table(*keys, nic, source.layout().patterns().front().base, source.nbytes());
  table.registration = keys;
  return table;
}

}  // namespace crossdock
