// Compiles {fmt}'s out-of-line functions once, for a static library. The installed binaries then need no libfmt.so.

#include <fmt/format-inl.h>

// format.h declares these two templates `extern`.
template auto fmt::detail::thousands_sep_impl<char>(locale_ref) -> thousands_sep_result<char>;
template auto fmt::detail::decimal_point_impl<char>(locale_ref) -> char;
