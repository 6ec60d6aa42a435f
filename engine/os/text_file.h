#pragma once

// Reads the text files and the folders of /proc and /sys.

#include <charconv>
#include <filesystem>
#include <fstream>
#include <locale>
#include <string>
#include <string_view>
#include <vector>

namespace crossdock::os {

/// Opens a file so that its numbers are parsed the same way, whatever locale the program has set.
inline std::ifstream open_text(const std::string& path) {
  std::ifstream in;
  in.imbue(std::locale::classic());
  in.open(path);
  return in;
}

/// Returns nothing if the file can't be read.
inline std::string first_line(const std::filesystem::path& file) {
  std::string line;
  std::getline(open_text(file), line);
  return line;
}

/// Returns 0 if the text starts with no number.
template <class Number>
Number leading_number(std::string_view text) {
  Number number{};
  std::from_chars(text.begin(), text.end(), number);
  return number;
}

/// Returns nothing if the folder can't be read.
inline std::vector<std::filesystem::path> entries_of(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> entries;
  std::error_code failure;
  for (std::filesystem::directory_iterator at(folder, failure), end; !failure && at != end; at.increment(failure)) {
    entries.push_back(*at);
  }
  return entries;
}

}  // namespace crossdock::os
