#pragma once

#include <string>

#include "base/file.h"
#include "base/thread_pool.h"

namespace bitsmith {

// A fast hash of part of a file, which finds damage and is no defence against forgery. Only this build can compare it.
std::string checksum(const File& file, int64_t offset, int64_t bytes, ThreadPool& pool);

// Of a whole file, for what is published.
std::string file_sha256(const fs::path& path);

}  // namespace bitsmith
