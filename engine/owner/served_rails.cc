#include "engine/owner/served_rails.h"

#include "crossdock/limits.h"
#include "engine/endpoint/engine.h"
#include "engine/rdma/nic_set.h"

namespace crossdock {
namespace {

constexpr std::size_t kMaxCardBytes = 1024;
constexpr std::size_t kMaxRails = 8 * kMaxNics;

}  // namespace

std::string RailRequest::encode() const {
  return Writer().text(transport).put(epoch).put(pair).put(queues).text(card).take();
}

RailRequest RailRequest::read(Reader& in) {
  RailRequest request{std::string(in.text(limits::kNameBytes)), in.get<std::uint64_t>(), in.get<NicPair>(),
                      in.get<std::uint8_t>(), std::string(in.text(kMaxCardBytes))};
  in.finish();
  return request;
}

std::unique_ptr<QueuePairs> answer_rail(const NicSet& nics, const RailRequest& request) {
  if (request.pair.theirs >= nics.addresses().size() || request.queues == 0 || request.queues > kMaxQueuePairs) {
    throw Malformed("no such rail");
  }
  std::unique_ptr<QueuePairs> queues;
  try {
    queues = nics.port(request.pair.theirs).nic->open({.count = request.queues, .depth = 1});
  } catch (const Error& error) {
    throw Error(Fault::no_route, error.what());  // unlike a failure to join, it is not a matter of waiting
  }
  queues->join(request.card);
  return queues;
}

void ServedRails::add(Core& core, const RailRequest& request, std::unique_ptr<QueuePairs> queues) {
  if (auto old = rails_.extract(request.pair)) discard(core, std::move(old.mapped()));
  if (rails_.size() == kMaxRails) throw Error(Fault::limit_exceeded, "it has too many rails from this endpoint");
  rails_[request.pair] = {nullptr, request.epoch, std::move(queues)};
}

void ServedRails::close(Core& core, std::uint64_t up_to_epoch) {
  for (auto at = rails_.begin(); at != rails_.end();) {
    const auto rail = at++;
    if (rail->second.epoch <= up_to_epoch) discard(core, std::move(rails_.extract(rail).mapped()));
  }
}

void ServedRails::discard(Core& core, Served rail) {
  if (!token_) token_ = std::make_shared<char>();
  rail.token = token_;
  core.discard(std::move(rail));
}

}  // namespace crossdock
