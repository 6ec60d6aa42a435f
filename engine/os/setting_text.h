#pragma once

// Values as people type them. Letter case never matters. A parser returns nothing for text that has no one meaning.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace crossdock::setting_text {

/// Without the white space round it, or the quotes that an env file has left.
std::string_view unwrapped(std::string_view text);

/// These change ASCII letters only, whatever the locale.
std::string lower_case(std::string_view text);
std::string upper_case(std::string_view text);

/// The items of `a,b`, `a b`, `a;b` or `["a", "b"]`.
std::vector<std::string> items(std::string_view text);

std::optional<bool> flag(std::string_view text);
/// Such as `4`, `0x6a` or `1_000`. No number is negative or infinite.
std::optional<double> number(std::string_view text);
/// Such as `4096`, `64MiB` or `1.5 Gi`. `64M` and `64MB` count in thousands for some programs, and not for others.
std::optional<double> bytes(std::string_view text);
/// Such as `10`, `10s`, `500 ms` or `1m30s`.
std::optional<double> seconds(std::string_view text);

}  // namespace crossdock::setting_text
