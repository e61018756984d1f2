#pragma once

#include <vector>

#include "hub/cache.h"

namespace bitsmith {

// Brings these files of a repository into its snapshot, several at a time, with a progress bar.
void download_files(const HubSettings& settings, const Repository& repository, const std::vector<RemoteFile>& files);

}  // namespace bitsmith
