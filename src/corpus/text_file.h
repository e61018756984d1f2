#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/file.h"
#include "corpus/arrow_rows.h"

struct gzFile_s;

namespace bitsmith {

// The most that is held of one JSON value, row of a table or line of a task file.
inline constexpr size_t kMaxRecordBytes = 2'000'000;

// UTF-8 text from a file or a pipe, gzipped or not, read once from start to end. It has no byte-order mark, and LF for
// CRLF. A Parquet or Arrow file reads as JSONL. Anything else is an error that says what the file is.
class TextFile {
 public:
  explicit TextFile(const fs::path& path);

  const std::string& name() const { return name_; }
  bool is_arrow() const { return arrow_.has_value(); }
  // "FILE, line N", or "FILE, row N", of the next unread byte.
  std::string where() const;
  // The unread text: at least `bytes` of it, unless the file ends first. It is valid until the next peek.
  std::string_view peek(size_t bytes = 1);
  // Moves past text that peek() has shown.
  void skip(size_t bytes);

 private:
  void read_block();

  std::string name_;
  std::optional<ArrowRows> arrow_;
  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> stream_;
  std::string text_;
  std::string held_back_;  // a CR or part of a character, at the end of the last block
  size_t next_ = 0;
  int64_t line_ = 1;
  bool started_ = false, ended_ = false;
};

}  // namespace bitsmith
