// Tests what an owner does with compressed frames, both honest and not.

#include <gtest/gtest.h>

#include "tests/engine/support/float_values.h"
#include "tests/engine/support/raw_peer.h"

namespace crossdock::testing {
namespace {

class CompressedSlices : public ::testing::Test {
 protected:
  static constexpr std::size_t kSliceBytes = 1 << 15;

  std::string_view memory() const { return {static_cast<char*>(region.memory().data), kSliceBytes}; }
  std::string header(Action action, std::size_t frame_bytes, std::uint64_t offset = 0) const {
    return request_with_frame(action, peer.handle(ticket.credential), Pattern::run(offset, kSliceBytes), frame_bytes);
  }
  SliceStatus write(const std::string& bytes, std::uint64_t offset = 0) const {
    return round_trip(connection, header(Action::write, bytes.size(), offset) + bytes).status;
  }
  std::string read(std::size_t max_frame_bytes) const {
    return receive_all(*connection.stream, round_trip(connection, header(Action::read, max_frame_bytes)).nbytes);
  }

  const std::string values = normal_values(Floats::bf16, kSliceBytes);
  const std::string compressed = frame_of(values);
  Endpoint endpoint{{.name = "owner", .listen = "127.0.0.1", .transports = {{"tcp"}}}};
  Region region = endpoint.allocate(kSliceBytes);
  Ticket ticket = Ticket::decode(endpoint.export_span(region, Access::read_write));
  RawPeer peer{ticket};
  RawConnection connection = peer.connection();
};

TEST_F(CompressedSlices, AReadGetsAFrameOnlyIfItAllowsOneThatLong) {
  EXPECT_EQ(write(compressed), SliceStatus::done);
  EXPECT_TRUE(read(compressed.size()) == compressed);
  for (const std::size_t allowed : {std::size_t{0}, std::size_t{1}, compressed.size() - 1})
    EXPECT_TRUE(read(allowed) == values) << allowed;
}

TEST_F(CompressedSlices, ADamagedOrRefusedFrameIsNotStoredAndKeepsTheConnectionUsable) {
  std::string damaged = compressed;
  damaged[compression::index_bytes(kSliceBytes)] ^= 1;
  EXPECT_EQ(write(damaged), SliceStatus::damaged);
  EXPECT_EQ(write(compressed.substr(0, 1000)), SliceStatus::damaged);
  EXPECT_EQ(write(random_bytes(compressed.size())), SliceStatus::damaged);
  EXPECT_EQ(write(compressed, 1), SliceStatus::out_of_range);
  EXPECT_EQ(memory().find_first_not_of('\0'), std::string_view::npos);
  EXPECT_EQ(write(compressed), SliceStatus::done);
  EXPECT_TRUE(memory() == values);
}

TEST_F(CompressedSlices, ARevokeDoesNotWaitForTheRestOfAFrameWhichThenNeverLands) {
  // The owner reads requests in order, so it has the first part of the frame soon after its reply to the empty request.
  const std::string first = empty_request() + header(Action::write, compressed.size()) + compressed.substr(0, 9000);
  EXPECT_EQ(round_trip(connection, first).status, SliceStatus::denied);
  endpoint.revoke(ticket.encode()).wait();
  EXPECT_EQ(round_trip(connection, compressed.substr(9000)).status, SliceStatus::denied);
  EXPECT_EQ(round_trip(connection, empty_request()).status, SliceStatus::denied);
  EXPECT_EQ(memory().find_first_not_of('\0'), std::string_view::npos);
}

}  // namespace
}  // namespace crossdock::testing
