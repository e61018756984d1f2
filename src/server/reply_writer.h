#pragma once

#include <memory>
#include <span>
#include <string>

#include "engine/request.h"
#include "server/api_error.h"
#include "server/http.h"
#include "text/reply_parser.h"

namespace bitsmith {

enum class StopCause { kEndOfTurn, kStopString, kToolCalls, kLength };

struct ReplyUsage {
  int64_t prompt_tokens = 0, cached_tokens = 0;  // a prompt counts once, however many answers it has
  int64_t generated_tokens = 0, reasoning_tokens = 0;
};

// What one token adds to one answer.
struct ReplyPiece {
  int index;  // of the answer: prompt × choices + choice
  std::span<const Token> prompt;
  const Event& event;
  bool is_first, is_thought;
  Reply reply;
  std::vector<std::string> call_ids;  // for reply.tool_calls
  std::optional<StopCause> stop;      // on the answer's last piece
};

// A protocol's JSON out, as a stream or as one body. It is called by one thread at a time.
class ReplyWriter {
 public:
  virtual ~ReplyWriter() = default;

  virtual void start(Exchange& exchange, int answers, int64_t prompt_tokens) = 0;
  virtual void write(Exchange& exchange, const ReplyPiece& piece) = 0;
  // Nothing has been sent for a while. Some clients count only events as signs of life.
  virtual void keep_alive(Exchange&) {}
  // Each gives the body, or the last event of a stream.
  virtual HttpResponse finish(Exchange& exchange, const ReplyUsage& usage) = 0;
  virtual HttpResponse fail(const ApiError& error) = 0;
};

std::string random_id(std::string_view prefix);

}  // namespace bitsmith
