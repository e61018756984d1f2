#pragma once

#include <memory>

#include "server/api_error.h"
#include "server/engine_thread.h"
#include "server/http.h"
#include "server/openai_request.h"

namespace bitsmith {

// Writes a request's events to the exchange in OpenAI's form, as a stream or as one body. It borrows the model.
std::unique_ptr<Listener> make_response_writer(const ResponseStyle& style, const ServedModel& model,
                                               std::shared_ptr<Exchange> exchange);

HttpResponse error_response(const ApiError& error);
HttpResponse model_response(const ServedModel& model, int64_t created, bool as_list);

}  // namespace bitsmith
