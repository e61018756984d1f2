#include "backend/backend.h"

#include <fmt/ranges.h>

#include <set>

namespace bitsmith {

std::string Backend::team_description() const {
  const std::vector<std::string> all = team().gather(description());
  return fmt::format("{}", fmt::join(std::set(all.begin(), all.end()), " and "));
}

}  // namespace bitsmith
