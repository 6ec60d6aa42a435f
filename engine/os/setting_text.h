#pragma once

// Parses the values of settings, as people type them. Letter case never matters. A parser returns nothing for text that
// is invalid or ambiguous.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace crossdock::setting_text {

/// Strips white space, and the quotes that an env file may have left.
std::string_view unwrapped(std::string_view text);

/// These change ASCII letters only, whatever the locale.
std::string lower_case(std::string_view text);
std::string upper_case(std::string_view text);

/// Returns the items of `a,b`, `a b`, `a;b` or `["a", "b"]`.
std::vector<std::string> items(std::string_view text);

std::optional<bool> flag(std::string_view text);
/// Parses `4`, `0x6a` or `1_000`. Refuses negative and infinite numbers.
std::optional<double> number(std::string_view text);
/// Parses `4096`, `64MiB` or `1.5 Gi`. Refuses `64M` and `64MB`, which are decimal in some programs and binary in
/// others.
std::optional<double> bytes(std::string_view text);
/// Parses `10`, `10s`, `500 ms` or `1m30s`.
std::optional<double> seconds(std::string_view text);

}  // namespace crossdock::setting_text
