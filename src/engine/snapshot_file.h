#pragma once

#include <string>

#include "base/file.h"
#include "engine/snapshot.h"

// A snapshot as a safetensors file. Its blocks are as the back end laid them out, so check one that has been read with
// StateLayout::describes before it runs.
namespace bitsmith {

struct SavedSnapshot {
  SequenceSnapshot snapshot;
  std::string note;  // the caller's own
};

void write_snapshot(const fs::path& path, const SequenceSnapshot& snapshot, std::string_view note);
SavedSnapshot read_snapshot(const fs::path& path);

}  // namespace bitsmith
