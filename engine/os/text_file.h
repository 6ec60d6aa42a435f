#pragma once

// Reads the text files of /proc and /sys.

#include <fstream>
#include <locale>
#include <string>

namespace crossdock::os {

/// Opens a file so that its numbers are parsed the same way, whatever locale the program has set.
inline std::ifstream open_text(const std::string& path) {
  std::ifstream in;
  in.imbue(std::locale::classic());
  in.open(path);
  return in;
}

}  // namespace crossdock::os
