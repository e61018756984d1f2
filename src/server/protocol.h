#pragma once

#include "server/api_call.h"
#include "server/fields.h"

// A protocol is only its JSON in and out.
namespace bitsmith {

struct Protocol {
  // Checks a request, and gives it the writer for its reply. The call borrows the model.
  ApiCall (*read)(Fields& body, const ServedModel& model);
  // A body, or the last event of a stream that has started.
  HttpResponse (*error)(const ApiError& error, bool streaming);
  // Agents look for each API's own words to know that they should shorten their history.
  ApiError (*too_long)(const PromptTooLong& error);
};

extern const Protocol kChatProtocol, kCompletionsProtocol, kResponsesProtocol, kMessagesProtocol;

// Throws an ApiError.
ApiCall read_api_call(const Protocol& protocol, std::string_view body, const ServedModel& model);

}  // namespace bitsmith
