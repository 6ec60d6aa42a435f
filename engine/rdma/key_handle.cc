#include "engine/rdma/key_handle.h"

#include "engine/os/text.h"

namespace crossdock {
namespace {

constexpr std::size_t kMaxReasonBytes = 4096;
constexpr std::uint32_t kMaxPieces = 1 << 20;

enum class HandleKind : std::uint8_t { staged = 0, keys = 1, pending = 2 };

}  // namespace

KeyRequest KeyRequest::repeated() const {
  if (round >= kMaxPieces) throw Malformed("its registration never ends");
  return {also, round + 1};
}

std::string KeyHandle::encode_pending() { return Writer().put(HandleKind::pending).take(); }

std::string KeyHandle::encode_staged(std::string_view why) {
  return Writer().put(HandleKind::staged).text(why.substr(0, kMaxReasonBytes)).take();
}

std::string KeyHandle::encode(const Keys& keys, std::uint64_t origin, const std::vector<NicAddress>& addresses) {
  Writer out;
  write_nic_addresses(out.put(HandleKind::keys), addresses);
  out.put(origin).put(keys.base).put(keys.size).put(static_cast<std::uint8_t>(keys.piece_bits)).put(keys.distances);
  out.put(keys.refused());
  for (std::size_t nic = 0; nic < keys.nics; ++nic) {
    out.count(keys.has(nic) ? keys.pieces() : 0);
    for (const MemoryKey key : keys.of(nic)) out.put(key);
  }
  return out.take();
}

KeyHandle KeyHandle::read(Reader& in) {
  KeyHandle handle;
  const HandleKind kind = in.choice(HandleKind::staged, HandleKind::pending);
  if (kind == HandleKind::staged) handle.why_staged = printable(in.text(kMaxReasonBytes));
  if (kind == HandleKind::keys) {
    std::vector<NicAddress> addresses = read_nic_addresses(in);
    const auto origin = in.get<std::uint64_t>();
    const auto base = in.get<std::uint64_t>();
    const auto size = in.get<std::uint64_t>();
    const auto piece_bits = in.get<std::uint8_t>();
    if (piece_bits > 40 || std::uint64_t{1} << piece_bits < kMinPieceBytes || size == 0)
      throw Malformed("its pieces are of no use");
    handle.keys = std::make_shared<RemoteKeys>(base, size, piece_bits, addresses.size(), in.get<Distances>());
    handle.keys->origin = origin;
    handle.keys->addresses = std::move(addresses);
    const auto refused = in.get<NicMask>();
    for (std::size_t nic = 0; nic < handle.keys->nics; ++nic) {
      std::vector<MemoryKey> keys;
      for (std::uint32_t left = in.count(kMaxPieces); left > 0; --left) keys.push_back(in.get<MemoryKey>());
      if (keys.empty()) continue;
      if (keys.size() != handle.keys->pieces()) throw Malformed("its keys don't fit its buffer");
      handle.keys->add(nic, std::move(keys));
    }
    handle.keys->refuse(refused | ~first_nics(handle.keys->nics));
  }
  in.finish();
  return handle;
}

}  // namespace crossdock
