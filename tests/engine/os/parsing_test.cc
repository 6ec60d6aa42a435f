// Inputs that a parser could take for something else. The fuzzers in tests/system/fuzz look for more.

#include <gtest/gtest.h>

#include <locale>
#include <stdexcept>

#include "engine/os/settings.h"
#include "engine/os/system.h"
#include "engine/os/text.h"
#include "tests/engine/support/raw_peer.h"

namespace crossdock::testing {
namespace {

TEST(Parsing, TakesNoFieldOfATicketFromItsChecksum) {
  const std::string whole = Ticket{.owner_addresses = "127.0.0.1:7", .parts = {{.nbytes = 64}}}.encode();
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

struct GroupsDigits : std::numpunct<char> {
  char do_decimal_point() const override { return ','; }
  char do_thousands_sep() const override { return '.'; }
  std::string do_grouping() const override { return "\3"; }
};

TEST(Parsing, TheProgramsLocaleChangesNoNameOrNumber) {
  const auto incarnation = os::random<Incarnation>();
  const os::Fd listener = local_address_of(incarnation).listen();
  const std::locale before = std::locale::global(std::locale(std::locale::classic(), new GroupsDigits));
  EXPECT_NO_THROW(local_address_of(incarnation).dial());
  EXPECT_EQ(fmt::format("{} {}", 1234567, 2.5), "1234567 2.5");
  EXPECT_EQ(Settings::from_environment({{"timeout", "2.500"}}).timeout, 2500ms);
  std::locale::global(before);
}

}  // namespace
}  // namespace crossdock::testing
