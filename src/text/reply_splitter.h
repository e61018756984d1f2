#pragma once

#include <memory>
#include <utility>

#include "text/reply_parser.h"

namespace bitsmith {

// The work of a ReplyParser. It takes one byte at a time, so that how the text was cut cannot matter.
class ReplySplitter {
 public:
  virtual ~ReplySplitter() = default;

  virtual void add(char byte) = 0;
  virtual void finish(Ending ending) = 0;
  virtual bool in_reasoning() const = 0;
  // What has become certain since the last call.
  Reply take() { return std::exchange(ready_, {}); }

 protected:
  Reply ready_;
};

// For a syntax that has channels.
std::unique_ptr<ReplySplitter> make_harmony_splitter(const ReplyFormat& format, const Json* tools);

}  // namespace bitsmith
