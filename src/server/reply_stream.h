#pragma once

#include <memory>

#include "server/api_call.h"
#include "server/request_log.h"

namespace bitsmith {

// Reads a call's events as thinking, text and tool calls, and hands them to the protocol's writer.
std::shared_ptr<Listener> make_reply_stream(ReplyRules rules, std::unique_ptr<ReplyWriter> writer,
                                            std::shared_ptr<LoggedExchange> exchange);

}  // namespace bitsmith
