#pragma once

#include <vector>

#include "checkpoint/inputs.h"
#include "checkpoint/model_names.h"

namespace bitsmith {

// What would keep an output from being written, found before any long work. None of these changes anything.

inline constexpr std::string_view kOverwriteAdvice = "choose another output, or pass --overwrite";

// Refuses a folder that is an input, or cannot be written.
void check_output_folder(const fs::path& output, const Inputs& inputs);
// `advice` ends the error.
void check_output_is_empty(const fs::path& output, std::string_view advice);
// Refuses a folder where a model of these names and its shards would replace anything but an earlier model's files.
// Returns the files that it would replace.
FileSet check_output_names(const fs::path& output, const Inputs& inputs, const FileSet& names);

// For a single result file, which `flag` named. Returns the path to write, with its links followed.
fs::path check_output_file(const fs::path& path, std::string_view flag, const Inputs& inputs, bool overwrite);

// Refuses a disk that cannot take `bytes` more at `output`.
void require_space(const fs::path& output, int64_t bytes);
// Whether the two lie on one disk, or will once they exist.
bool share_a_disk(const fs::path& a, const fs::path& b);

// None if it is no folder.
std::vector<fs::path> entries_of(const fs::path& folder);

}  // namespace bitsmith
