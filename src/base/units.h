#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace bitsmith {

// "20GB", "512 mb", "1.5GiB" or plain bytes. `flag` names the argument in an error.
int64_t parse_size(std::string_view text, std::string_view flag);
// "20.01 GB"
std::string format_size(int64_t bytes);
// "42s", "3m 05s", "2h 10m"
std::string format_duration(double seconds);
// "20,012,590,336"
std::string format_count(int64_t count);

}  // namespace bitsmith
