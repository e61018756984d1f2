#pragma once

#include <string>
#include <string_view>

#include "base/file.h"
#include "base/json.h"

namespace bitsmith {

// Receives the texts and chats of a file, in order. Each call returns false to stop.
class DocumentSink {
 public:
  enum class End { kNotYet, kOfRecord, kOfFile };

  virtual ~DocumentSink() = default;
  // The next part of a text. Where the parts are cut depends on how the file is stored.
  virtual bool add_text(std::string_view part, End end) = 0;
  // {"messages": [...]}, with or without "tools".
  virtual bool add_chat(const Json& chat, const std::string& where) = 0;
};

// Reads a file in any format and layout of docs/data.md, in memory that does not grow with it.
void read_documents(const fs::path& path, DocumentSink& sink);

}  // namespace bitsmith
