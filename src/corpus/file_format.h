#pragma once

#include "corpus/text_file.h"

namespace bitsmith {

struct FileFormat {
  enum class Kind { kPlain, kJson, kTable };
  Kind kind = Kind::kPlain;
  char delimiter = ',';
  // Plain text that starts like records: "JSON" or "a table".
  std::string_view resembles;
};

// From the start of the file, and from its name where that leaves a doubt. Nothing is read past.
FileFormat find_format(TextFile& file);

}  // namespace bitsmith
