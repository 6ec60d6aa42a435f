#include "engine/transport/tls_stream.h"

#include <gtest/gtest.h>
#include <malloc.h>
#include <sys/wait.h>

#include <random>
#include <thread>

#include "crossdock/error.h"
#include "engine/os/system.h"

namespace crossdock::testing {
namespace {

/// One direction of a connection in memory.
struct Pipe {
  std::string bytes;
  std::size_t capacity = 1 << 20;
  std::size_t most_per_call = 1 << 20;
  bool fails_once = false;
};

class PipeStream final : public Stream {
 public:
  PipeStream(Pipe& out, Pipe& in) : out_(out), in_(in) {}

  std::size_t send(std::span<const iovec> data) override {
    if (std::exchange(out_.fails_once, false)) throw os::SystemError("send", ENOBUFS);
    const std::size_t count = std::min({data[0].iov_len, out_.capacity - out_.bytes.size(), out_.most_per_call});
    out_.bytes.append(static_cast<const char*>(data[0].iov_base), count);
    return count;
  }
  std::size_t receive(std::span<const iovec> buffers) override {
    const std::size_t count =
        in_.bytes.copy(static_cast<char*>(buffers[0].iov_base), std::min(buffers[0].iov_len, in_.most_per_call));
    in_.bytes.erase(0, count);
    return count;
  }
  os::Next await(bool /*sending*/, bool /*receiving*/) override { return {}; }

 private:
  Pipe& out_;
  Pipe& in_;
};

struct TlsPair {
  explicit TlsPair(const Key& server_key = {{1, 2}})
      : server(std::make_unique<PipeStream>(down, up), TlsRole::server, server_key) {}

  void shake_hands() {
    for (int round = 0; round < 10'000; ++round) {
      const bool client_done = client.finish_handshake();
      if (server.finish_handshake() && client_done) return;
    }
    FAIL() << "the handshake is stuck";
  }
  std::size_t send(std::string_view text) {
    const iovec part{const_cast<char*>(text.data()), text.size()};
    return client.send({&part, 1});
  }
  std::string receive(std::size_t most = 64) {
    std::string text(most, '\0');
    const iovec part{text.data(), most};
    text.resize(server.receive({&part, 1}));
    return text;
  }

  Pipe up;
  Pipe down;
  TlsStream client{std::make_unique<PipeStream>(up, down), TlsRole::client, {{1, 2}}};
  TlsStream server;
};

TEST(Tls, CarriesScatteredBytesThroughAnyBackPressure) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): to be repeatable
  std::string source(3 << 20, '\0');
  os::fill_random(source.data(), source.size());
  const auto cut = [&](std::string& bytes, std::size_t from) {
    std::vector<iovec> parts;
    while (from < bytes.size() && parts.size() < 40) {
      const std::size_t length = std::min<std::size_t>(1 + random() % (1U << random() % 17), bytes.size() - from);
      parts.push_back({bytes.data() + std::exchange(from, from + length), length});
    }
    return parts;
  };
  for (const std::size_t capacity : {700U, 100'000U, 1U << 20}) {
    TlsPair pair;
    pair.up.capacity = capacity;
    pair.up.most_per_call = pair.down.most_per_call = capacity / 2;
    std::string target(source.size(), '\0');
    for (std::size_t sent = 0, received = 0; received < source.size();) {
      sent += pair.client.send(cut(source, sent));
      received += pair.server.receive(cut(target, received));
    }
    EXPECT_TRUE(target == source);
  }
}

TEST(Tls, SendsNothingToAnEndWithAnotherKey) {
  TlsPair pair(Key{{1, 3}});
  EXPECT_EQ(pair.send("secret"), 0);
  EXPECT_THROW(pair.shake_hands(), Error);
}

TEST(Tls, DeliversWhatCameBeforeAnAlteredRecordAndNothingOfIt) {
  TlsPair pair;
  pair.shake_hands();
  pair.send("first");
  pair.send("second");
  EXPECT_EQ(pair.up.bytes.find("first"), std::string::npos);
  pair.up.bytes[pair.up.bytes.size() - 20] ^= 1;
  EXPECT_EQ(pair.receive(), "first");
  EXPECT_THROW(pair.receive(), Error);
}

TEST(Tls, NeverSendsTwiceWhatAFailedSendHadTakenAndStillReceives) {
  TlsPair pair;
  pair.shake_hands();
  pair.up.fails_once = true;
  EXPECT_THROW(pair.send("once"), os::SystemError);
  EXPECT_THROW(pair.send("once"), os::SystemError);
  EXPECT_EQ(pair.receive(), "");
  std::string text = "last";
  const iovec part{text.data(), text.size()};
  pair.server.send({&part, 1});
  EXPECT_EQ(pair.client.receive({&part, 1}), text.size());
}

// Neither sanitizer's allocator is safe in the child of a process with threads.
#if !defined(__SANITIZE_THREAD__) && !defined(__SANITIZE_ADDRESS__)
TEST(Tls, AChildThatIsForkedAmidHandshakesCanMakeItsOwn) {
  std::jthread busy([](const std::stop_token& stop) {
    while (!stop.stop_requested()) TlsPair().shake_hands();
  });
  for (int round = 0; round < 200; ++round) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(20);
      const Identity identity;
      TlsPair().shake_hands();
      _exit(0);
    }
    int status = 0;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    ASSERT_EQ(status, 0);
  }
}
#endif

TEST(Tls, AsksForAnotherStepWhileItHoldsInput) {
  TlsPair pair;
  pair.shake_hands();
  pair.send("ab");
  pair.send("c");
  for (const char* expected : {"a", "b"}) {
    EXPECT_EQ(pair.receive(1), expected);
    EXPECT_EQ(pair.server.await(false, true).kind, os::Next::Kind::again);
  }
  EXPECT_EQ(pair.receive(1), "c");
  EXPECT_EQ(pair.server.await(false, true).kind, os::Next::Kind::sleep);
}

TEST(Tls, KeepsNoBufferOnceAShortMessageHasLeft) {
  const auto heap_bytes = [] { return static_cast<std::int64_t>(mallinfo2().uordblks + mallinfo2().hblkhd); };
  TlsPair pair;
  pair.shake_hands();
  pair.client.await(false, true);
  const std::int64_t idle = heap_bytes();
  pair.send("hello");
  EXPECT_LT(heap_bytes() - idle, 64 << 10);
  EXPECT_EQ(pair.receive(), "hello");
}

TEST(Tls, LeavesTheBytesAfterItsHandshakeUnread) {
  TlsPair pair;
  while (!pair.client.finish_handshake()) pair.server.finish_handshake();
  pair.up.bytes += "cleartext";
  EXPECT_TRUE(pair.server.finish_handshake());
  EXPECT_EQ(pair.up.bytes, "cleartext");
  EXPECT_EQ(pair.down.bytes, "");
}

// A key update is a record of its own, so it shows as a send that is longer than the others.
TEST(Tls, ChangesItsKeyLongBeforeThatWearsOut) {
  TlsPair pair;
  pair.shake_hands();
  pair.send("x");
  const std::size_t record_bytes = pair.up.bytes.size();
  int updates = 0;
  for (int count = 0; count < 70'000; ++count) {
    ASSERT_EQ(pair.receive(), "x");
    pair.send("x");
    updates += pair.up.bytes.size() > record_bytes ? 1 : 0;
  }
  EXPECT_EQ(updates, 1);
}

}  // namespace
}  // namespace crossdock::testing
