#pragma once

#include <map>
#include <vector>

#include "base/file.h"
#include "format/gguf.h"

namespace bitsmith {

// Whether the name ends in .gguf, in any case, and is not a folder's.
bool is_gguf_path(const fs::path& path);

// A GGUF file, or all the parts of a split one, mapped and checked.
class GgufSet {
 public:
  // Any part will do.
  explicit GgufSet(const fs::path& path);

  const std::vector<fs::path>& paths() const { return paths_; }
  // The first part, which holds the metadata.
  const Gguf& header() const { return parts_.front(); }
  const std::map<std::string_view, const GgufTensor*>& tensors() const { return by_name_; }
  // Null if there is none.
  const GgufTensor* find(std::string_view name) const;
  // Takes every file out of the resident set. They stay readable.
  void release() const;

 private:
  void add_part(const fs::path& path);

  std::vector<fs::path> paths_;
  std::vector<MappedFile> mappings_;
  std::vector<Gguf> parts_;
  std::map<std::string_view, const GgufTensor*> by_name_;
};

}  // namespace bitsmith
