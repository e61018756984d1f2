#pragma once

#include <map>

#include "server/openai/common.h"

namespace bitsmith {

// A tool as the client knows it. The model sees every one as a plain function.
struct ClientTool {
  std::string name, name_space;
  bool custom = false;  // it takes one text, which the model gives as the argument kCustomInput
};
using ClientTools = std::map<std::string, ClientTool>;  // by the name that the model sees

inline constexpr const char* kCustomInput = "input";

// `echoed` has the request's fields that a response repeats.
std::unique_ptr<ReplyWriter> make_responses_writer(const ApiCall& call, const ServedModel& model, const Json& echoed,
                                                   ClientTools tools);
HttpResponse responses_error(const ApiError& error, bool streaming);

}  // namespace bitsmith
