#pragma once

#include "base/file.h"

namespace bitsmith {

// Gives `folder` the source's files, as links, and the adapter's tokenizer, chat templates and generation settings in
// the place of the source's. The licences and notices of both are kept.
void link_merged_files(const fs::path& source, const fs::path& adapter, const fs::path& folder);

}  // namespace bitsmith
