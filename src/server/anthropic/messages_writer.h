#pragma once

#include "server/protocol.h"

namespace bitsmith {

std::unique_ptr<ReplyWriter> make_messages_writer(const ApiCall& call, const ServedModel& model);
HttpResponse anthropic_error(const ApiError& error, bool streaming = false);

}  // namespace bitsmith
