#include "engine/rdma/chain.h"

#include "engine/os/cursor.h"

namespace crossdock {

void Chain::build(const Striper::Slice& slice, const Sge* bounce) {
  works_.clear();
  segments_.clear();
  const Striper::Job& job = *slice.job;
  const SubTransfer& sub_transfer = *job.sub_transfer;
  const Target& target = *sub_transfer.targets[sub_transfer.remote.find(slice.end - 1)->tag];
  const bool reads = sub_transfer.action == Action::read;
  const bool may_inline = !reads && !sub_transfer.place.on_gpu();
  const Layout bounced = bounce ? Layout(Pattern::run(bounce->address, bounce->length)) : Layout();

  Cursor here(bounce ? bounced : slice.scope->local());
  for (Cursor there(slice.scope->remote()); !there.ended();) {
    const RemoteKeys& their_keys = keys_of(target, there.tag());
    if (pair_.theirs >= their_keys.nics) throw Malformed("its NICs have changed");
    const Sge local{here.address()};
    const std::uint64_t remote = there.address();
    const Keys::Found theirs = their_keys.find(remote, pair_.theirs);
    const Keys::Found ours =
        bounce ? Keys::Found{bounce->key, bounce->length} : job.keys[here.tag()]->find(local.address, pair_.ours);
    const auto length = static_cast<std::uint32_t>(std::min({here.left(), there.left(), ours.left, theirs.left}));

    const bool goes_on = !works_.empty() && remote == end_ && theirs.key == works_.back().key;
    if (goes_on && segments_.back().address + segments_.back().length == local.address &&
        segments_.back().key == ours.key) {
      segments_.back().length += length;
    } else {
      if (!goes_on || works_.back().segments == limits_.gather) works_.push_back({remote, theirs.key, 0, reads});
      segments_.push_back({local.address, length, ours.key});
      ++works_.back().segments;
    }
    end_ = remote + length;
    works_.back().inlined = may_inline && end_ - works_.back().address <= limits_.inline_bytes;
    here.advance(length);
    there.advance(length);
  }
}

void Chain::add_flush(const Sge& scratch) {
  works_.push_back({.address = end_ - 1, .key = works_.back().key, .segments = 1, .reads = true});
  segments_.push_back({scratch.address, 1, scratch.key});
}

}  // namespace crossdock
