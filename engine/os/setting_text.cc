#include "engine/os/setting_text.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <span>

namespace crossdock::setting_text {
namespace {

constexpr std::string_view kSpace = " \t\r\n";

struct Unit {
  std::string_view names;  ///< Separated by spaces.
  double scale;
};

constexpr std::array kByteUnits = {Unit{"b byte bytes", 1}, Unit{"ki kib", 0x1p10}, Unit{"mi mib", 0x1p20},
                                   Unit{"gi gib", 0x1p30},  Unit{"ti tib", 0x1p40}, Unit{"pi pib", 0x1p50}};

constexpr std::array kTimeUnits = {Unit{"ns", 1e-9},
                                   Unit{"us µs μs usec usecs microsecond microseconds", 1e-6},
                                   Unit{"ms msec msecs millisecond milliseconds", 1e-3},
                                   Unit{"s sec secs second seconds", 1},
                                   Unit{"m min mins minute minutes", 60},
                                   Unit{"h hr hrs hour hours", 3600},
                                   Unit{"d day days", 86400}};

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

std::string with_letters_moved(std::string_view text, char from, char to) {
  std::string out(text);
  for (char& letter : out) {
    if (letter >= from && letter < from + 26) letter = static_cast<char>(letter - from + to);
  }
  return out;
}

bool is_among(std::string_view word, std::string_view words) { return std::ranges::count(items(words), word) > 0; }

// Removes digit separators. A single comma may be a decimal comma, so commas count only if there are two or more.
std::string without_grouping(std::string_view text) {
  const auto is_digit = [&](std::size_t at) { return at < text.size() && text[at] >= '0' && text[at] <= '9'; };
  const bool commas_group = std::ranges::count(text, ',') > 1;
  std::string out;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const bool between_digits = at > 0 && is_digit(at - 1) && is_digit(at + 1);
    const bool before_three = is_digit(at + 2) && is_digit(at + 3) && !is_digit(at + 4);
    const bool groups = text[at] == '_' || (text[at] == ',' && commas_group && before_three);
    if (!between_digits || !groups) out += text[at];
  }
  return out;
}

std::optional<double> take_number(std::string_view& text) {
  if (text.starts_with('+')) text.remove_prefix(1);
  double value = 0;
  std::uint64_t whole = 0;
  const bool hexadecimal = text.starts_with("0x");
  const auto parsed = hexadecimal ? std::from_chars(text.begin() + 2, text.end(), whole, 16)
                                  : std::from_chars(text.begin(), text.end(), value);
  if (parsed.ec != std::errc{} || !std::isfinite(value) || std::signbit(value)) return {};
  text = trimmed({parsed.ptr, text.end()});
  return hexadecimal ? static_cast<double>(whole) : value;
}

// Parses a bare number, or up to `most_terms` numbers that each have a unit. Larger units must come first.
std::optional<double> quantity(std::string_view typed, std::span<const Unit> units, std::size_t most_terms) {
  const std::string plain = without_grouping(lower_case(typed));
  std::string_view text = plain;
  double total = 0;
  for (std::size_t term = 0; term < most_terms; ++term) {
    const std::optional<double> count = take_number(text);
    if (!count || (term == 0 && text.empty())) return count;
    const std::string_view name = text.substr(0, text.find_first_of("0123456789"));
    const auto unit =
        std::ranges::find_if(units, [&](const Unit& each) { return is_among(trimmed(name), each.names); });
    if (unit == units.end()) return {};
    total += *count * unit->scale;
    units = {units.begin(), unit};
    text.remove_prefix(name.size());
    if (text.empty()) return total;
  }
  return {};
}

}  // namespace

std::string_view unwrapped(std::string_view text) {
  text = trimmed(text);
  const bool quoted = text.starts_with('"') || text.starts_with('\'');
  return quoted && text.find(text.front(), 1) == text.size() - 1 ? trimmed(text.substr(1, text.size() - 2)) : text;
}

std::string lower_case(std::string_view text) { return with_letters_moved(text, 'A', 'a'); }

std::string upper_case(std::string_view text) { return with_letters_moved(text, 'a', 'A'); }

std::vector<std::string> items(std::string_view text) {
  if (text.starts_with('[') && text.ends_with(']')) text = text.substr(1, text.size() - 2);
  std::vector<std::string> found;
  while (!text.empty()) {
    const std::string_view item = text.substr(0, text.find_first_of(",; \t\r\n\"'"));
    if (!item.empty()) found.emplace_back(item);
    text.remove_prefix(std::min(item.size() + 1, text.size()));
  }
  return found;
}

std::optional<bool> flag(std::string_view text) {
  const std::string word = lower_case(text);
  if (is_among(word, "1 on yes y true t enable enabled")) return true;
  if (is_among(word, "0 off no n false f disable disabled")) return false;
  return {};
}

std::optional<double> number(std::string_view text) { return quantity(text, {}, 1); }

std::optional<double> bytes(std::string_view text) { return quantity(text, kByteUnits, 1); }

std::optional<double> seconds(std::string_view text) { return quantity(text, kTimeUnits, kTimeUnits.size()); }

}  // namespace crossdock::setting_text
