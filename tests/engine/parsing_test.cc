// Inputs that a parser could take for something else. The fuzzers in tests/fuzz look for more.

#include <gtest/gtest.h>

#include <stdexcept>

#include "engine/core/settings.h"
#include "tests/engine/raw_peer.h"

namespace crossdock::testing {
namespace {

TEST(Parsing, TakesNoFieldOfATicketFromItsChecksum) {
  const std::string whole = Ticket{.owner_address = "127.0.0.1:7", .parts = {{.nbytes = 64}}}.encode();
  const std::string_view body = std::string_view(whole).substr(0, whole.size() - sizeof(std::uint64_t));
  ASSERT_EQ(with_ticket_checksum(body), whole);
  for (std::size_t size = 0; size < body.size(); ++size) {
    EXPECT_THROW(Ticket::decode(with_ticket_checksum(body.substr(0, size))), std::invalid_argument) << size;
  }
}

TEST(Parsing, ReadsASettingPastANullByte) {
  using namespace std::string_literals;
  EXPECT_THROW(Settings::from_environment({{"threads", "4\0 or so"s}}), std::invalid_argument);
  EXPECT_THROW(Settings::from_environment({{"timeout", "\0"s}}), std::invalid_argument);
}

}  // namespace
}  // namespace crossdock::testing
