// Tests libfabric's Connection over an endpoint whose every completion and message the test chooses, including those
// that no honest peer sends. The conformance suite runs it over a real provider.

#include <gtest/gtest.h>

#include <cstring>

#include "backends/libfabric/connection.h"
#include "engine/wire/codec.h"

namespace crossdock::libfabric {
namespace {

using Words = std::array<std::uint64_t, 5>;  ///< A message as it travels: the token, the kind, and three values.

struct ScriptedEndpoint final : RdmEndpoint {
  struct Bound final : Registration {
    explicit Bound(int& its_count) : count(++its_count) {}
    ~Bound() override { --count; }
    int& count;
  };

  std::string address() const override { return {}; }
  void connect(std::string_view /*address*/) override {}
  std::unique_ptr<Registration> bind_memory(const MemoryRequest& request) override {
    auto bound = std::make_unique<Bound>(bindings);
    bound->key = 1ULL << 63;
    bound->origin = request.address;
    return bound;
  }
  bool post(const Rma& rma, Request& request) override { return posted.emplace_back(rma, &request), true; }
  bool send(iovec message, void* /*descriptor*/, Request& request) override {
    std::memcpy(&sent.emplace_back(), message.iov_base, sizeof(Words));
    return request.done = true;
  }
  bool receive(iovec buffer, void* /*descriptor*/, Request& request) override {
    return receives.emplace_back(buffer, &request), true;
  }
  bool progress() override { return false; }
  int wait_fd() const override { return -1; }
  bool may_sleep() override { return true; }
  void close() override { EXPECT_EQ(bindings, 0); }

  std::vector<std::pair<Rma, Request*>> posted;
  std::vector<Words> sent;
  std::deque<std::pair<iovec, Request*>> receives;
  int bindings = 0;
};

class ScriptedConnection : public ::testing::Test, Device {
 protected:
  struct User final : RegionUser {
    explicit User(Connection& its_connection) : connection(its_connection) {}
    void unbind(MemoryKey handle) override { connection.unbind(handle); }
    Connection& connection;
  };

  ScriptedConnection() { connection.connect(Writer().put(kTheirToken).flag(false).take(), user); }

  void deliver(Message::Kind kind, std::array<std::uint64_t, 3> values, std::uint64_t token_error = 0) {
    const Words words{Reader(connection.address()).get<std::uint64_t>() + token_error, static_cast<std::uint64_t>(kind),
                      values[0], values[1], values[2]};
    const auto [buffer, request] = endpoint.receives.front();
    endpoint.receives.pop_front();
    std::memcpy(buffer.iov_base, &words, sizeof words);
    request->done = true;
    request->received_bytes = sizeof words;
    connection.advance();
  }

  void write(std::uint64_t address, std::optional<std::uint32_t> immediate, std::uint64_t source = 4096) {
    const WorkRequest request{address, kHandle, 1};
    const Sge bytes{source, 100};
    connection.post(0, {&request, 1}, {&bytes, 1}, immediate);
  }

  /// Returns the immediate of each arrival, and -1 for each chain that is done.
  std::vector<std::int64_t> completions() {
    connection.advance();
    connection.advance();
    std::array<Completion, 8> all;
    std::vector<std::int64_t> found;
    for (const Completion& one : std::span(all).first(connection.take_completions(all))) {
      found.push_back(one.kind == Completion::Kind::received ? std::int64_t{one.immediate} : -1);
    }
    return found;
  }

  static constexpr std::uint64_t kTheirToken = 77;
  static constexpr MemoryKey kHandle = 5;
  const DeviceInfo described{.request_bytes = 200};
  const std::shared_ptr<RegionTable> regions = std::make_shared<RegionTable>();
  Connection connection{*this, regions, {.depth = 8, .receives = 2}};
  ScriptedEndpoint& endpoint = static_cast<ScriptedEndpoint&>(connection.endpoint());
  const std::shared_ptr<User> user = std::make_shared<User>(connection);

 private:
  const DeviceInfo& info() const override { return described; }
  std::unique_ptr<Registration> register_memory(const MemoryRequest& /*request*/) override { return nullptr; }
  std::unique_ptr<RdmEndpoint> open_endpoint() override { return std::make_unique<ScriptedEndpoint>(); }
};

TEST_F(ScriptedConnection, AnImmediateAndACompletionWaitForEveryEarlierWrite) {
  write(1000, {});
  write(1100, 9);
  EXPECT_EQ(endpoint.sent, (std::vector<Words>{{kTheirToken, 3, kHandle}}));
  deliver(Message::Kind::key, {kHandle, 1ULL << 63, 1000});
  ASSERT_EQ(endpoint.posted.size(), 2);
  EXPECT_EQ(endpoint.posted[1].first.key, 1ULL << 63);
  EXPECT_EQ(endpoint.posted[1].first.address, 100);

  endpoint.posted[1].second->done = true;
  EXPECT_TRUE(completions().empty());
  EXPECT_EQ(endpoint.sent.size(), 1);
  endpoint.posted[0].second->done = true;
  EXPECT_EQ(completions(), (std::vector<std::int64_t>{-1, -1}));
  EXPECT_EQ(endpoint.sent.back(), (Words{kTheirToken, 2, 0, 100, 9}));
}

TEST_F(ScriptedConnection, WaitingWritesAreJoinedOnlyIfTheyAdjoinOnBothSidesAndFit) {
  for (const auto& [target, source] : {std::pair(0U, 0U), {100, 100}, {200, 200}, {300, 301}, {401, 401}}) {
    write(target, {}, source);
  }
  deliver(Message::Kind::key, {kHandle, 1, 0});
  std::vector<std::size_t> lengths;
  for (const auto& [rma, request] : endpoint.posted) lengths.push_back(rma.local[0].iov_len);
  EXPECT_EQ(lengths, (std::vector<std::size_t>{200, 100, 100, 100}));
  endpoint.posted[0].second->done = true;
  EXPECT_EQ(completions(), (std::vector<std::int64_t>{-1, -1}));
}

TEST_F(ScriptedConnection, ImmediatesComeInOrderAndNoneIsLostWhileTheUserDoesNotPoll) {
  for (const std::uint64_t number : {1U, 2U, 0U, 3U, 4U}) deliver(Message::Kind::arrival, {number, 0, 10 + number});
  EXPECT_EQ(completions(), (std::vector<std::int64_t>{10, 11, 12}));
  EXPECT_EQ(completions(), (std::vector<std::int64_t>{13, 14}));
}

TEST_F(ScriptedConnection, AStrangersMessageIsIgnoredAndAPeersDamagedOneIsRefused) {
  deliver(Message::Kind::arrival, {0, 0, 1}, 1);
  EXPECT_TRUE(completions().empty());
  deliver(Message::Kind::arrival, {0, 0, 1});
  EXPECT_THROW(deliver(Message::Kind::arrival, {0, 0, 1}), Malformed);
  EXPECT_THROW(deliver(Message::Kind::arrival, {1ULL << 40, 0, 1}), Malformed);
  EXPECT_THROW(deliver(Message::Kind{}, {}), Malformed);
}

TEST_F(ScriptedConnection, AKeyIsGivenOnlyForMemoryThatIsOpenToPeers) {
  auto closed_first = regions->add({4096, 100, true}, nullptr);
  const auto open = regions->add({8192, 100, true}, nullptr);
  const auto local = regions->add({12288, 100}, nullptr);
  const auto answer_to = [&](MemoryKey handle) {
    deliver(Message::Kind::key_request, {handle});
    return static_cast<Message::Kind>(endpoint.sent.back()[1]);
  };
  const MemoryKey stale = closed_first->remote_key;
  EXPECT_EQ(answer_to(stale), Message::Kind::key);
  EXPECT_EQ(answer_to(open->remote_key), Message::Kind::key);
  EXPECT_EQ(answer_to(local->remote_key), Message::Kind::no_such_key);
  EXPECT_EQ(endpoint.bindings, 2);
  closed_first.reset();
  EXPECT_EQ(endpoint.bindings, 1);
  EXPECT_EQ(answer_to(stale), Message::Kind::no_such_key);
  connection.unbind_all();
  connection.close();
}

}  // namespace
}  // namespace crossdock::libfabric
