// Tests what an owner does with frames that no correct holder sends.

#include <gtest/gtest.h>

#include <array>
#include <random>
#include <thread>

#include "tests/engine/support/raw_peer.h"

namespace crossdock::testing {
namespace {

constexpr std::uint64_t kBytes = 4096;

// This races with the write on purpose, because nothing announces that part of a message has arrived.
[[gnu::no_sanitize("thread")]] void await_arrival(const volatile char* byte) {
  while (*byte == 0) std::this_thread::yield();
}

/// The ticket covers the middle third of the region; the rest are guard bytes.
class Owner : public ::testing::Test {
 protected:
  Ticket issue(Access access = Access::read_write) {
    return Ticket::decode(endpoint.export_span(region.slice(kBytes, 2 * kBytes), access));
  }

  std::span<char> memory() const { return {static_cast<char*>(region.memory().data), 3 * kBytes}; }
  std::size_t changed_bytes() const { return 3 * kBytes - static_cast<std::size_t>(std::ranges::count(memory(), 0)); }
  std::string add_one(std::uint64_t offset, bool signal = false) const {
    return Writer().put(peer.proof(ticket.credential)).put(offset).put(Atomic{.operand = 1}).flag(signal).take();
  }

  void expect_untouched_and_still_serving() {
    EXPECT_EQ(changed_bytes(), 0);
    const RawPeer other(ticket);
    EXPECT_EQ(round_trip(other.connection(),
                         request(Action::write, other.handle(ticket.credential), Pattern::run(kBytes - 8, 8)))
                  .status,
              SliceStatus::done);
    EXPECT_EQ(changed_bytes(), 8);
  }

  Endpoint endpoint{{.name = "owner", .listen = "127.0.0.1", .transports = {{"tcp"}}}};
  Region region = endpoint.allocate(3 * kBytes);
  Ticket ticket = issue();
  RawPeer peer{ticket};
};

TEST_F(Owner, RefusesRangesPastTheTicketAndKeepsTheConnectionUsable) {
  const RawConnection connection = peer.connection();
  const std::array<std::uint64_t, 2> ids = {0, kBytes / 16};
  for (const Action action : {Action::write, Action::read}) {
    for (const Pattern& pattern : {Pattern::run(kBytes - 7, 8), Pattern::run(kBytes, 1), Pattern::run(1ULL << 61, 8),
                                   Pattern{.count = 2, .size = 16, .stride = 16, .ids = ids.data()}}) {
      const SliceReply reply = round_trip(connection, request(action, peer.handle(ticket.credential), pattern));
      EXPECT_EQ(reply.status, SliceStatus::out_of_range);
      EXPECT_EQ(reply.nbytes, 0);
    }
  }
  expect_untouched_and_still_serving();
}

TEST_F(Owner, HangsUpOnRangesThatWrap) {
  const std::array<std::uint64_t, 2> ids = {0, ~0ULL};
  const std::array<std::uint64_t, 3> falling = {16, 0, 32};
  for (const Pattern& pattern :
       {Pattern::run(~0ULL - 3, 8), Pattern{.count = 2, .size = 8, .stride = 8, .ids = ids.data()},
        Pattern{.count = 2, .ids = ids.data(), .marks = falling.data()}}) {
    EXPECT_THROW(round_trip(peer.connection(), request(Action::write, peer.handle(ticket.credential), pattern)),
                 os::SystemError);
  }
  expect_untouched_and_still_serving();
}

TEST_F(Owner, ChecksTheFarCornerOfAGrid) {
  const std::uint64_t id = 0;
  const auto grid = [&](const std::array<std::uint64_t, 2>& axis, std::uint32_t skipped = 0) {
    const Pattern pattern{
        .count = 2, .size = 8, .ids = &id, .depth = 1, .axes = axis.data(), .cells = 8, .skipped = skipped};
    return request(Action::write, peer.handle(ticket.credential), pattern);
  };
  EXPECT_EQ(round_trip(peer.connection(), grid({2, kBytes - 7})).status, SliceStatus::out_of_range);
  for (const std::string& lie : {grid({2, ~0ULL - 7}), grid({0, 8}), grid({1ULL << 33, 8}), grid({2, 8}, 2)}) {
    EXPECT_THROW(round_trip(peer.connection(), lie), os::SystemError);
  }
  expect_untouched_and_still_serving();
}

TEST_F(Owner, HangsUpOnLengthsThatLie) {
  const std::string honest = request(Action::write, peer.handle(ticket.credential), Pattern::run(0, 8));
  const auto header = Reader(honest).get<SliceRequest>();
  std::array<SliceRequest, 7> lies = {header, header, header, header, header, header, header};
  lies[0].nbytes = 4;
  lies[1].nbytes = ~0U;
  lies[2].pattern_bytes = ~0U;
  lies[3].patterns = 9;
  lies[4].action = 7;
  lies[5].frame_bytes = 8;
  lies[6].frame_bytes = ~0U;
  for (const SliceRequest& lie : lies) {
    EXPECT_THROW(round_trip(peer.connection(), encoded(lie) + honest.substr(sizeof lie)), os::SystemError);
  }
  expect_untouched_and_still_serving();
}

TEST_F(Owner, ChecksTheKeyAndTheAccessOfEveryRequest) {
  Credential guessed = ticket.credential;
  guessed.key.words[1] ^= 1;
  const Ticket revoked = issue();
  endpoint.revoke(revoked.encode()).wait();

  const RawConnection connection = peer.connection();
  for (const auto& [action, credential] :
       {std::pair(Action::write, guessed), std::pair(Action::read, guessed),
        std::pair(Action::write, revoked.credential), std::pair(Action::write, issue(Access::read).credential),
        std::pair(Action::read, issue(Access::write).credential)}) {
    const SliceReply reply = round_trip(connection, request(action, peer.handle(credential), Pattern::run(0, 64)));
    EXPECT_EQ(reply.status, SliceStatus::denied);
    EXPECT_EQ(reply.nbytes, 0);
  }
  expect_untouched_and_still_serving();
}

TEST_F(Owner, TakesAProofOnlyFromTheHolderAndOnTheConnectionThatItWasMadeFor) {
  const Credential& credential = ticket.credential;
  RawPeer other(issue(Access::read));
  const RawConnection connection = peer.connection();
  for (const TicketProof& foreign : {TicketProof{credential.id, credential.key}, peer.proof(credential),
                                     peer.handle(credential, 2), other.handle(credential)}) {
    EXPECT_EQ(round_trip(connection, request(Action::write, foreign, Pattern::run(0, 8))).status, SliceStatus::denied);
  }
  EXPECT_THROW(other.call(1, CallKind::atomic, add_one(0)), Error);
  expect_untouched_and_still_serving();
}

// The impostor knows a valid ticket, and the other holder's public key, but not its private key.
TEST_F(Owner, AdmitsNoHolderUnderTheIdentityOfAnother) {
  Hello hello{peer.identity().public_key(), ticket.owner, os::random<Key>()};
  hello.tickets = {hello.prover().prove(ticket.credential)};
  FramedStream stream(os::Address::parse(ticket.owner_addresses, false).dial());
  stream.queue(preamble() + frame(FrameKind::hello, hello.encode()));
  Frame reply = next_frame(stream);
  ASSERT_EQ(reply.kind, FrameKind::proceed);
  stream.start_tls(TlsRole::client, hello.tls_key(ticket.credential.key, Identity(), Proceed::read(reply.body).from));
  stream.queue(frame(FrameKind::introduction, EndpointInfo{"raw", "127.0.0.1:1", "", {"tcp"}}.encode()));
  EXPECT_THROW(next_frame(stream), Error);
  EXPECT_NO_THROW(peer.call(1, CallKind::notify, "the real holder is still connected"));
}

TEST_F(Owner, RevokesInTheMiddleOfAMessageWithoutWaitingForItsRest) {
  const Ticket revoked = issue();
  const RawConnection connection = peer.connection();
  const std::string bytes = request(Action::write, peer.handle(revoked.credential), Pattern::run(0, kBytes));
  send_all(*connection.stream, bytes.substr(0, bytes.size() - 100));
  await_arrival(&memory()[2 * kBytes - 101]);

  endpoint.revoke(revoked.encode()).wait();
  std::ranges::fill(memory(), 0);
  EXPECT_EQ(round_trip(connection, bytes.substr(bytes.size() - 100)).status, SliceStatus::denied);
  expect_untouched_and_still_serving();
}

TEST_F(Owner, ServesNoConnectionWithoutThePairingKeyOrFromAFencedEpoch) {
  const std::string bytes = request(Action::write, peer.handle(ticket.credential, 5), Pattern::run(0, 8));
  EXPECT_THROW(round_trip(peer.connection(5, Key{}), bytes), Error);

  const RawConnection old = peer.connection(5);
  EXPECT_EQ(round_trip(old, request(Action::write, {}, Pattern::run(0, 8))).status, SliceStatus::denied);
  peer.call(1, CallKind::fence, Writer().put<std::uint64_t>(5).bytes());
  EXPECT_THROW(round_trip(old, bytes), os::SystemError);
  EXPECT_THROW(round_trip(peer.connection(5), bytes), os::SystemError);
  expect_untouched_and_still_serving();
}

TEST_F(Owner, RefusesAtomicsOutsideTheTicketOrMisaligned) {
  std::uint64_t number = 0;
  for (const std::uint64_t offset : {kBytes, kBytes - 4, std::uint64_t{3}, ~std::uint64_t{7}}) {
    EXPECT_THROW(peer.call(++number, CallKind::atomic, add_one(offset)), Error);
  }
  expect_untouched_and_still_serving();
}

TEST_F(Owner, AppliesARepeatedCallOnceAndAnOvertakenOneNever) {
  const auto word = [](const std::string& reply) { return Reader(reply).get<std::uint64_t>(); };
  // Call numbers near the top of their range must work too.
  constexpr std::uint64_t kFirst = ~std::uint64_t{9};
  EXPECT_EQ(word(peer.call(kFirst, CallKind::atomic, add_one(0))), 0);
  EXPECT_EQ(word(peer.call(kFirst + 2, CallKind::atomic, add_one(0))), 1);
  EXPECT_EQ(word(peer.call(kFirst, CallKind::atomic, add_one(0))), 0);
  peer.send_call(kFirst + 1, CallKind::atomic, add_one(0));
  EXPECT_EQ(word(peer.call(kFirst + 3, CallKind::atomic, add_one(0, true))), 0) << "a signal learns nothing";
  EXPECT_EQ(memory()[kBytes], 3);
}

TEST_F(Owner, RefusesACallWithBytesLeftOver) {
  EXPECT_THROW(peer.call(1, CallKind::atomic, add_one(0) + "x"), Error);
  expect_untouched_and_still_serving();
}

TEST_F(Owner, GivesARemoteHolderNoAddress) {
  const std::string body = peer.call(1, CallKind::open, Writer().put(peer.proof(ticket.credential)).count(0).bytes());
  Reader in(body);
  const Grant grant = Grant::read(in);
  EXPECT_FALSE(grant.buffers.at(0).lent);
  EXPECT_EQ(grant.buffers.at(0).salted_origin, 0);
  EXPECT_NE(grant.layout.patterns().front().base, os::address_of(memory().data()));
  EXPECT_THROW(
      peer.call(2, CallKind::export_memory,
                Writer().put(peer.proof(ticket.credential)).count(0).put<std::uint64_t>(0).text("tcp").bytes()),
      Error);
}

TEST_F(Owner, SurvivesRandomDamageToRequests) {
  const std::array<std::uint64_t, 3> ids = {5, 0, 9};
  const std::string honest =
      request(Action::write, peer.handle(ticket.credential), {.count = 3, .size = 16, .stride = 32, .ids = ids.data()});
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): to be repeatable
  for (int round = 0; round < 1000; ++round) {
    std::string damaged = honest;
    for (int hit = 0; hit <= round % 3; ++hit) damaged[random() % (honest.size() - 48)] = static_cast<char>(random());
    const RawConnection connection = peer.connection();
    send_all(*connection.stream, damaged);
    shutdown(connection.socket, SHUT_WR);
    EXPECT_THROW(receive_all(*connection.stream, 1 << 20), os::SystemError);
  }
  std::ranges::fill(memory().subspan(kBytes, kBytes), 0);
  expect_untouched_and_still_serving();
}

}  // namespace
}  // namespace crossdock::testing
