#pragma once

#include <string_view>

#include "format/side_file_names.h"
#include "model/model_files.h"
#include "text/boundary_tokens.h"

// The files that travel with the weights.
namespace bitsmith {

inline constexpr std::string_view kProvenanceName = "bitsmith.json";

class SideFiles {
 public:
  // It warns of a tokenizer that cannot be read, so make it before the work.
  explicit SideFiles(fs::path source);

  const BoundaryTokens& boundaries() const { return boundaries_; }
  // Copies them byte for byte, but for the generation config's end tokens. A lone tokenizer.model gets a
  // tokenizer.json.
  void write(const fs::path& folder, bool with_vision) const;

 private:
  fs::path source_;
  BoundaryTokens boundaries_;
  bool converts_ = false;
};

}  // namespace bitsmith
