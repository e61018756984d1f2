#pragma once

#include <optional>
#include <string_view>

#include "base/file.h"
#include "base/function_ref.h"

// Changes to files that a kill or a power cut leaves either undone or whole.
namespace bitsmith {

// Ends the name of every file or folder that is still being written.
inline constexpr std::string_view kPartialSuffix = ".partial-bitsmith";

// write_file for contents that come in pieces. What a killed run left beside `path` goes with the next write.
void replace_file(const fs::path& path, FunctionRef<void(const File&)> write);
// Throws what replace_file would throw on finding that it cannot create a file there.
void check_replaceable(const fs::path& path);

// Renames a file, or copies it to another disk, and puts that on disk.
void move_file(const fs::path& from, const fs::path& to);
// The same for a folder. False if it would have to go to another disk.
bool move_folder(const fs::path& from, const fs::path& to);

// Creates and locks a file that its holder may rename or remove. Empty if another holds it and `wait` is off.
std::optional<File> lock_path(const fs::path& path, bool wait);

}  // namespace bitsmith
