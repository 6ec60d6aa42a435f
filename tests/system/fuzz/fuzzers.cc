// Fuzzes the engine's parsers: fuzzers TARGET CORPUS [libFuzzer's flags]. A corpus that is a folder is given seeds.
// An exception that the parser's callers don't expect escapes, and so is a failure.

#include <sys/socket.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <source_location>

#include "engine/channel/channel_calls.h"
#include "engine/compression/block.h"
#include "engine/device/atomic.h"
#include "engine/os/cursor.h"
#include "engine/os/settings.h"
#include "engine/rdma/nic_pairs.h"
#include "engine/wire/calls.h"
#include "tests/engine/support/float_values.h"
#include "tests/engine/support/raw_peer.h"

extern "C" int LLVMFuzzerRunDriver(int* argc, char*** argv, int (*run)(const std::uint8_t*, std::size_t));

namespace crossdock::testing {
namespace {

using Seeds = std::vector<std::string>;

/// In an input, this value is replaced by a valid proof, which no fuzzer would guess.
constexpr TicketProof kPlaceholder{TicketId{0x1111111111111111}, {{0x2222222222222222, 0x3333333333333333}}};
constexpr Credential kCredential{kPlaceholder.id, kPlaceholder.tag};

void require(bool holds, std::source_location where = std::source_location::current()) {
  if (holds) return;
  std::cerr << where.file_name() << ':' << where.line() << ": an invariant is broken\n";
  std::abort();
}

template <class Refusal = Malformed, class Parse>
auto unless_refused(const Parse& parse) -> std::optional<decltype(parse())> {
  try {
    return parse();
  } catch (const Refusal&) {
    return {};
  }
}

// Patterns and grants

std::vector<Pattern> sample_patterns() {
  static constexpr std::array<std::uint64_t, 3> kIds = {5, 0, 9};
  static constexpr std::array<std::uint64_t, 4> kMarks = {7, 8, 24, 29};
  static constexpr std::array<std::uint64_t, 4> kAxes = {2, 16, 3, 40};
  const Pattern blocks{.base = 8, .count = 3, .size = 8, .stride = 128, .ids = kIds.data()};
  Pattern segments = blocks;
  segments.marks = kMarks.data();
  Pattern grid = blocks;
  grid.count = 14;
  grid.depth = 2;
  grid.axes = kAxes.data();
  grid.cells = 6;
  grid.skipped = 1;
  return {Pattern::run(16, 200), blocks, segments, grid};
}

// A grid may have 2^31 runs, so only the first and the last few are looked at.
void check_runs(const Pattern& pattern) {
  constexpr std::uint64_t kAtEachEnd = 64;
  for (std::uint64_t index = 0; index < pattern.count; ++index) {
    if (index == kAtEachEnd) index = std::max(index, pattern.count - kAtEachEnd);
    const std::uint64_t address = pattern.address(index);
    const std::uint64_t length = pattern.length(index);
    require(length > 0 && pattern.low <= address && address < pattern.high && length <= pattern.high - address);
    require(pattern.index_of(pattern.bytes_before(index)) == index);
    require(pattern.bytes_before(index) + length <= pattern.nbytes());
  }
}

// Checks that a slice still names the same bytes after it has been encoded and decoded.
void check_slice(const Layout& whole) {
  const std::uint64_t offset = whole.nbytes() / 3;
  const Layout part = whole.slice(offset, whole.fit(offset, kMaxSliceBytes, 32));
  Cursor expected(whole, offset);
  for (const Pattern& pattern : part.patterns()) {
    const std::string bytes = Writer().pattern(pattern).take();
    const std::optional<Pattern> sent = unless_refused([&] { return Reader(bytes).pattern(); });
    if (!sent) return require(pattern.high >> 62 != 0);
    const Layout received(*sent);
    require(received.nbytes() == pattern.nbytes());
    for (Cursor at(received); !at.ended();) {
      require(at.address() == expected.address() && at.tag() == expected.tag());
      const std::uint64_t step = std::min(at.left(), expected.left());
      at.advance(step);
      expected.advance(step);
    }
  }
}

Seeds pattern_seeds() {
  Seeds seeds;
  for (const Pattern& pattern : sample_patterns()) seeds.push_back(Writer().pattern(pattern).take());
  return seeds;
}

void fuzz_pattern(std::string_view input) {
  Reader in(input);
  const std::optional<Pattern> pattern = unless_refused([&] { return in.pattern(); });
  if (!pattern) return;
  check_runs(*pattern);
  require(Writer().pattern(*pattern).raw(in.rest()).bytes() == input);
  check_slice(Layout(*pattern));
}

Seeds grant_seeds() {
  Grant grant;
  grant.buffers = {{.size = 4096, .mappable = true, .lent = true}, {.kind = MemoryKind::cuda, .size = 64}};
  Seeds seeds;
  for (const Pattern& pattern : sample_patterns()) {
    grant.layout.append(pattern);
    seeds.push_back(grant.encode());
    grant.layout.append(Pattern::run(0, 64, 1));
  }
  return seeds;
}

void fuzz_grant(std::string_view input) {
  Reader in(input);
  const std::optional<Grant> grant = unless_refused([&] { return Grant::read(in); });
  if (!grant) return;
  for (const Pattern& pattern : grant->layout.patterns()) {
    check_runs(pattern);
    const RemoteBuffer& buffer = grant->buffers.at(pattern.tag);
    require(!buffer.lent || !buffer.mappable || pattern.high <= buffer.size);
  }
  const std::string bytes = grant->encode();
  Reader again(bytes);
  require(Grant::read(again).encode() == bytes);
  check_slice(grant->layout);
}

// Tickets. An input lacks the checksum, which would stop nearly every mutation.

Seeds ticket_seeds() {
  Seeds seeds = {
      Ticket{Incarnation{1}, "decode-0", "127.0.0.1:7", kCredential, Access::read, false, {{.nbytes = 64}}}.encode(),
      Ticket{
          Incarnation{2}, "d", "[::1]:7,127.0.0.2:8", kCredential, Access::write, true, {{"k", 0, 8, 0}, {"v", 8, 9}}}
          .encode()};
  for (std::string& seed : seeds) seed.resize(seed.size() - sizeof(std::uint64_t));
  return seeds;
}

void fuzz_ticket(std::string_view input) {
  unless_refused<std::invalid_argument>([&] { return Ticket::decode(input); });
  const std::string with_checksum = with_ticket_checksum(input);
  const auto ticket = unless_refused<std::invalid_argument>([&] { return Ticket::decode(with_checksum); });
  if (!ticket) return;
  std::uint64_t total = 0;
  for (const Ticket::Part& part : ticket->parts) {
    require(part.start == total && !__builtin_add_overflow(total, part.nbytes, &total));
  }
  const std::string bytes = ticket->encode();
  require(bytes.size() <= with_checksum.size());
  require(Ticket::decode(bytes).encode() == bytes);
}

// The handshake and the frames. The first byte of an input says how the rest is cut up and read.

// A message that was accepted must encode to the same number of bytes, unless some of its text was escaped.
template <class Message>
void check_message(Reader in) {
  const auto encode = [](const Message& message) {
    if constexpr (requires { message.encode(); }) {
      return message.encode();
    } else {
      Writer out;
      message.write(out);
      return out.take();
    }
  };
  const std::size_t size = Reader(in).rest().size();
  const std::optional<Message> message = unless_refused([&] { return Message::read(in); });
  if (!message) return;
  const std::string bytes = encode(*message);
  if (bytes.find("\\x") != std::string::npos) return;
  require(bytes.size() + in.rest().size() == size);
  Reader again(bytes);
  require(encode(Message::read(again)) == bytes);
}

void check_body(Frame received) {
  Reader& in = received.body;
  if (received.kind == FrameKind::hello) check_message<Hello>(in);
  if (received.kind == FrameKind::connection_hello) check_message<ConnectionHello>(in);
  if (received.kind == FrameKind::proceed) check_message<Proceed>(in);
  if (received.kind == FrameKind::welcome) check_message<EndpointInfo>(in);
  if (received.kind == FrameKind::call) {
    check_message<RailCall>(in);
    check_message<AttachCall>(in);
    check_message<DetachCall>(in);
  }
  if (received.kind == FrameKind::reply) check_message<AttachReply>(in);
  if (received.kind == FrameKind::setup) check_message<NicAddress>(in);
  if (received.kind != FrameKind::refusal) return;
  if (const auto error = unless_refused([&] { return read_error(in, in.get<Fault>()); })) {
    require(error->fault() >= Fault::failed && error->fault() <= Fault::limit_exceeded);
    require(std::ranges::none_of(std::string_view(error->what()), [](unsigned char code) { return code < ' '; }));
  }
}

Seeds frames_seeds() {
  const EndpointInfo info{"decode-0", "127.0.0.1:7", "boot", {"shm", "tcp"}, kCredential.key};
  Writer refusal;
  write_error(refusal, {Fault::access_denied, "the ticket was revoked"});
  Writer nic;
  NicAddress{"mlx5_0", 1, 2}.write(nic);
  Seeds seeds;
  for (const std::string& first :
       {frame(FrameKind::hello, Hello{{}, Incarnation{2}, {}, {}, {kPlaceholder}}.encode()),
        frame(FrameKind::proceed, Proceed{{}, 1}.encode()),
        frame(FrameKind::connection_hello,
              ConnectionHello{Incarnation{1}, kCredential.key, 3, ConnectionKind::express, "tcp"}.encode()),
        frame(FrameKind::welcome, info.encode()), frame(FrameKind::refusal, refusal.bytes()),
        frame(FrameKind::call, RailCall{"rdma", 1, {0, 1}, 4, "address"}.encode()),
        frame(FrameKind::call, AttachCall{1, kPlaceholder, {{kPlaceholder, 8, 2}}, {{"rdma", 1, "address"}}}.encode()),
        frame(FrameKind::call, DetachCall{1, TargetSide::owner, {Fault::cancelled, "it was removed"}}.encode()),
        frame(FrameKind::reply, AttachReply{"address", true}.encode()), frame(FrameKind::setup, nic.bytes())}) {
    seeds.push_back(static_cast<char>(41 * seeds.size()) + preamble() + first + frame(FrameKind::goodbye, {}));
  }
  return seeds;
}

void fuzz_frames(std::string_view input) {
  constexpr std::size_t kMaxBytes = 2048;
  if (input.empty()) return;
  const auto mode = static_cast<unsigned char>(input.front());
  input.remove_prefix(1);
  std::array<int, 2> ends{};
  require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0);
  SocketStream sender(os::Fd(ends[0], "make a socket pair"));
  FramedStream stream{os::Fd(ends[1], "make a socket pair")};
  std::string seen = preamble();
  try {
    for (std::size_t sent = 0; sent < input.size();) {
      const std::string_view piece = input.substr(sent, 1 + mode / 2U + sent / 4);
      send_all(sender, std::string(piece));
      sent += piece.size();
      while (std::optional<Frame> received = stream.receive(kMaxBytes, mode % 2 == 0)) {
        const std::string_view body = Reader(received->body).rest();
        seen += frame(received->kind, body);
        require(body.size() <= kMaxBytes && input.starts_with(seen));
        check_body(std::move(*received));
      }
    }
  } catch (const WrongVersion&) {
    require(!input.starts_with(preamble()));
  } catch (const Malformed&) {
    require(input != seen);
  }
}

// Settings. An input is a name, `=` and a value.

Seeds settings_seeds() {
  Seeds seeds = {"transports=shm, tcp",    "timeout=0.25",     "timeout=1m 30s",
                 "staging_bytes='64 MiB'", "rdma_gid_index=3", "rdma_devices=^=mlx5_0:1,mlx5_1"};
  for (const SettingInfo& row : Settings::from_environment().describe()) seeds.push_back(row.name + '=' + row.value);
  return seeds;
}

void fuzz_settings(std::string_view input) {
  const std::size_t cut = input.find('=');
  if (cut == std::string_view::npos) return;
  const std::string name(input.substr(0, cut));
  const std::string value(input.substr(cut + 1));
  const auto settings =
      unless_refused<std::invalid_argument>([&] { return Settings::from_environment({{name, value}}); });
  if (!settings) return;
  require(settings->timeout > Duration{} && settings->timeout <= kMaxTimeout);
  require(settings->threads > 0 && settings->tcp_streams > 0);
  require(settings->queue_depth > 0 && settings->queue_depth <= kMaxQueueDepth);
  require(settings->rdma_queue_pairs > 0 && settings->rdma_queue_pairs <= kMaxQueuePairs);
  for (const SettingInfo& row : settings->describe()) {
    if (row.name != name) continue;
    if (row.type == "integer") require(row.value.find_first_not_of("0123456789") == std::string::npos);
    Settings::from_environment({{name, row.value}});  // A value that is shown must be accepted.
  }
}

// Compressed frames. An input is a slice's length in two bytes, and then its frame.

Seeds compression_seeds() {
  Seeds seeds;
  for (const Floats floats : {Floats::bf16, Floats::fp16, Floats::fp32}) {
    for (const std::uint16_t nbytes : {std::uint16_t{4096}, std::uint16_t{5001}})
      seeds.push_back(encoded(nbytes) + frame_of(normal_values(floats, nbytes)));
  }
  return seeds;
}

// The buffers are of the exact lengths, so that AddressSanitizer sees any access past them.
void fuzz_compression(std::string_view input) {
  if (input.size() < sizeof(std::uint16_t)) return;
  std::vector<char> decoded(Reader(input).get<std::uint16_t>() + std::size_t{input[0] == 0 && input[1] == 0});
  const std::vector<char> frame(input.begin() + sizeof(std::uint16_t), input.end());
  const bool accepted = compression::decompress({frame.data(), frame.size()}, layout_of(decoded));

  // What was accepted, or else the input itself, must survive a round trip.
  const std::string values = accepted ? std::string(decoded.begin(), decoded.end()) : std::string(input);
  const std::string again = frame_of(values);
  std::string back(values.size(), '\0');
  require(again.empty() || (compression::decompress(again, layout_of(back)) && back == values));
}

// A real owner, over loopback. The owner never dials anyone, because it opens no ticket, and `tcp` has no holder to
// drain.

/// Exports every other block of two regions: one for reading and writing, and one for reading. The rest are guard
/// bytes.
class FuzzedOwner {
 public:
  static constexpr std::size_t kBlock = 256;
  static constexpr std::size_t kBytes = 17 * kBlock;
  static constexpr char kGuard = 'G';
  static constexpr char kExported = 'L';

  static FuzzedOwner& instance() {
    // The owner is never destroyed, because libFuzzer may exit from any thread.
    static auto* const owner = new FuzzedOwner;
    return *owner;
  }

  static std::string with_proof(std::string_view input, const TicketProof& proof) {
    std::string bytes(input);
    const std::string placeholder = encoded(kPlaceholder);
    for (std::size_t at = 0; (at = bytes.find(placeholder, at)) != std::string::npos;) {
      bytes.replace(at, placeholder.size(), encoded(proof));
    }
    return bytes;
  }

  /// A request may name the ticket's bytes many times over, and so be long enough to shrink.
  static bool is_frame_of_exported(std::string_view frame) {
    constexpr std::size_t kEntryBytes = sizeof(compression::BlockEntry);
    if (frame.size() < compression::kBlockBytes / 2) return false;
    // The first block follows the index, so its offset gives the number of blocks. The last is filled up with zeros.
    std::string values;
    for (std::uint32_t number = 0; number < Reader(frame).get<std::uint32_t>() / kEntryBytes; ++number) {
      const auto entry = Reader(frame.substr(number * kEntryBytes)).get<compression::BlockEntry>();
      compression::BlockWords words{};
      if (!compression::decode_block(entry, number, frame.substr(entry.offset).data(), words, {{}, {}})) return false;
      values.append(reinterpret_cast<const char*>(words.data()), sizeof words);
    }
    return !values.empty() && values.find_first_not_of('\0', values.find_first_not_of(kExported)) == std::string::npos;
  }

  void check_guards() const {
    require(bytes_of(readable_) == untouched_);
    for (std::size_t at = 0; at < kBytes; at += 2 * kBlock) {
      require(bytes_of(writable_).substr(at, kBlock) == untouched_.substr(at, kBlock));
    }
  }

  Endpoint endpoint{{.name = "owner", .listen = "127.0.0.1", .transports = {{"tcp"}}}};

 private:
  static std::string_view bytes_of(const Region& region) { return {static_cast<char*>(region.memory().data), kBytes}; }

  Ticket export_blocks(const Region& region, Access access) {
    for (std::size_t at = 0; at < kBytes; ++at) untouched_[at] = at / kBlock % 2 == 0 ? kGuard : kExported;
    std::ranges::copy(untouched_, static_cast<char*>(region.memory().data));
    const std::array<std::int64_t, 8> ids = {3, 1, 15, 7, 5, 13, 9, 11};
    return Ticket::decode(endpoint.export_span(region.blocks(ids, {.size = kBlock}), access));
  }

  std::string untouched_ = std::string(kBytes, '\0');
  Region writable_ = endpoint.allocate(kBytes);
  Region readable_ = endpoint.allocate(kBytes);

 public:
  const Ticket read_write_ticket = export_blocks(writable_, Access::read_write);
  const Ticket read_only_ticket = export_blocks(readable_, Access::read);
};

Seeds request_seeds() {
  Seeds seeds;
  for (const Pattern& pattern : sample_patterns()) {
    seeds.push_back(request(Action::write, kPlaceholder, pattern) + empty_request());
    seeds.push_back(request(Action::read, kPlaceholder, pattern));
  }
  seeds.push_back(request(Action::write, kPlaceholder, Pattern::run(8 * FuzzedOwner::kBlock - 8, 8)) + seeds.back());
  const Pattern whole = Pattern::run(0, 8 * FuzzedOwner::kBlock);
  seeds.push_back(request_with_frame(Action::write, kPlaceholder, whole, 64) + std::string(64, '\3'));
  static constexpr std::array<std::uint64_t, 4> kSameBlock{};
  const Pattern repeated{.count = 4, .size = whole.size - 1, .ids = kSameBlock.data()};
  seeds.push_back(
      request_with_frame(Action::read, kPlaceholder, repeated, compression::max_frame_bytes(repeated.nbytes())));
  return seeds;
}

// Returns everything that the owner sends before it closes the connection.
std::string send_and_read_replies(const RawConnection& connection, const std::string& requests) {
  std::string replies;
  try {
    send_all(*connection.stream, requests);
    shutdown(connection.socket, SHUT_WR);
    for (std::array<char, 4096> bytes;;) {
      await(connection.stream->await(false, true));
      const iovec buffer{bytes.data(), bytes.size()};
      replies.append(bytes.data(), connection.stream->receive({&buffer, 1}));
    }
  } catch (const os::SystemError&) {
    return replies;
  }
}

void fuzz_requests(std::string_view input) {
  FuzzedOwner& owner = FuzzedOwner::instance();
  static const RawPeer peer(owner.read_only_ticket);
  send_and_read_replies(peer.connection(),
                        FuzzedOwner::with_proof(input, peer.handle(owner.read_write_ticket.credential)));
  const std::string replies = send_and_read_replies(
      peer.connection(), FuzzedOwner::with_proof(input, peer.handle(owner.read_only_ticket.credential)));
  for (std::string_view rest = replies; rest.size() >= sizeof(SliceReply);) {
    const auto reply = Reader(rest).get<SliceReply>();
    const std::string_view data = rest.substr(sizeof reply, reply.nbytes);
    require(reply.status <= SliceStatus::out_of_range || reply.status == SliceStatus::receiving);
    require((reply.status == SliceStatus::done) == (reply.nbytes > 0));
    require(data.find_first_not_of(FuzzedOwner::kExported) == std::string_view::npos ||
            FuzzedOwner::is_frame_of_exported(data));
    rest.remove_prefix(sizeof reply + data.size());
  }
  owner.check_guards();
}

Seeds calls_seeds() {
  const auto call = [](CallKind kind) { return Writer().put(kind); };
  return {call(CallKind::open).put(kPlaceholder).count(0).take(),
          call(CallKind::export_memory).put(kPlaceholder).count(0).put<std::uint64_t>(0).text("tcp").take(),
          call(CallKind::drain).put(kPlaceholder.id).flag(false).take(),
          call(CallKind::rail).raw(RailCall{"tcp", 1, {0, 1}, 4, "address"}.encode()).take(),
          call(CallKind::atomic).put(kPlaceholder).put<std::uint64_t>(248).put(Atomic{.operand = 1}).flag(false).take(),
          call(CallKind::notify).raw("request-7").take(),
          call(CallKind::fence).put<std::uint64_t>(1).take()};
}

// Every call gets a reply, if only an error.
void fuzz_calls(std::string_view input) {
  if (input.empty()) return;
  FuzzedOwner& owner = FuzzedOwner::instance();
  static RawPeer peer(owner.read_only_ticket);
  static std::uint64_t number = 0;
  for (const Ticket* ticket : {&owner.read_write_ticket, &owner.read_only_ticket}) {
    const std::string body = FuzzedOwner::with_proof(input.substr(1), peer.proof(ticket->credential));
    ++number;
    peer.send_call(number, static_cast<CallKind>(input.front()), body, number);
    require(peer.next_frame().body.get<std::uint64_t>() == number);
  }
  owner.endpoint.notifications();
  owner.check_guards();
}

// The handshake with a real owner. The first byte of an input says at which step the rest is sent.

enum HandshakeStep : std::uint8_t { kFirstBytes, kAfterHello, kAfterConnectionHello, kUnderTls, kHandshakeSteps };

// Returns the first flight of a TLS client whose key the owner doesn't have.
std::string client_hello() {
  std::array<int, 2> ends{};
  require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0);
  TlsStream client(std::make_unique<SocketStream>(os::Fd(ends[0], "make a socket pair")), TlsRole::client, {});
  require(!client.finish_handshake());
  std::array<char, 4096> bytes{};
  const iovec buffer{bytes.data(), bytes.size()};
  return {bytes.data(), os::receive(os::Fd(ends[1], "make a socket pair"), {&buffer, 1})};
}

std::string hello_frame(const TicketProof& proof) {
  static const Identity identity;
  const Hello hello{identity.public_key(), FuzzedOwner::instance().read_only_ticket.owner, {}, {}, {proof}};
  return preamble() + frame(FrameKind::hello, hello.encode());
}

Seeds handshake_seeds() {
  const auto at = [](HandshakeStep step, const std::string& bytes) { return static_cast<char>(step) + bytes; };
  const EndpointInfo info{"raw", "127.0.0.1:1,[::1]:2", "boot", {"tcp"}, kCredential.key};
  return {at(kFirstBytes, hello_frame(kPlaceholder) + client_hello()),
          at(kFirstBytes, preamble() + frame(FrameKind::connection_hello, ConnectionHello{}.encode())),
          at(kAfterHello, client_hello()), at(kAfterConnectionHello, client_hello()),
          at(kUnderTls, frame(FrameKind::introduction, info.encode()) + frame(FrameKind::goodbye, {}))};
}

// Without the key, no input gets the owner to say its name, or to take a notification.
void fuzz_handshake(std::string_view input) {
  if (input.empty()) return;
  FuzzedOwner& owner = FuzzedOwner::instance();
  const Ticket& ticket = owner.read_only_ticket;
  static RawPeer peer(ticket);
  const auto step = static_cast<unsigned char>(input.front()) % kHandshakeSteps;
  const TicketProof proof = Hello{}.prover().prove(ticket.credential);
  std::string bytes = FuzzedOwner::with_proof(input.substr(1), proof);
  if (step == kAfterHello) bytes.insert(0, hello_frame(proof));
  if (step == kAfterConnectionHello)
    bytes.insert(0, preamble() + frame(FrameKind::connection_hello, peer.hello().encode()));

  FramedStream stream = step == kUnderTls ? dial_with(ticket, Identity())
                                          : FramedStream(os::Address::parse(ticket.owner_addresses, false).dial());
  const std::string replies = send_and_read_replies({stream.socket().get(), stream.release()}, bytes);
  require(step == kUnderTls || replies.find(Writer().text("owner").bytes()) == std::string::npos);
  static std::uint64_t number = 0;
  ++number;
  peer.send_call(number, CallKind::notify, "", number);
  require(peer.next_frame().body.get<std::uint64_t>() == number);
  require(step == kUnderTls || owner.endpoint.notifications().size() == 1);
  owner.endpoint.notifications();
  owner.check_guards();
}

struct Target {
  std::string_view name;
  Seeds (*seeds)();
  void (*run)(std::string_view);
};

constexpr std::array kTargets = {
    Target{"pattern", pattern_seeds, fuzz_pattern},
    Target{"grant", grant_seeds, fuzz_grant},
    Target{"ticket", ticket_seeds, fuzz_ticket},
    Target{"frames", frames_seeds, fuzz_frames},
    Target{"settings", settings_seeds, fuzz_settings},
    Target{"requests", request_seeds, fuzz_requests},
    Target{"calls", calls_seeds, fuzz_calls},
    Target{"handshake", handshake_seeds, fuzz_handshake},
    Target{"compression", compression_seeds, fuzz_compression},
};

}  // namespace
}  // namespace crossdock::testing

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): that is how a fuzzer fails
  using crossdock::testing::kTargets;
  static const auto* const target =
      std::ranges::find(kTargets, argc > 2 ? argv[1] : "", &crossdock::testing::Target::name);
  if (target == kTargets.end()) {
    std::cerr << "usage: fuzzers TARGET CORPUS [libFuzzer's flags]\n";
    return 2;
  }
  if (const std::filesystem::path corpus = argv[2]; is_directory(corpus)) {
    int number = 0;
    for (const std::string& seed : target->seeds())
      std::ofstream(corpus / ("seed-" + std::to_string(++number))) << seed;
  }
  argv[1] = argv[0];
  --argc;
  ++argv;
  return LLVMFuzzerRunDriver(&argc, &argv, [](const std::uint8_t* data, std::size_t size) {
    target->run({reinterpret_cast<const char*>(data), size});
    return 0;
  });
}
